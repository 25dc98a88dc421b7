"""Runs untrusted Python under bubblewrap. Private; docs/sandbox.md says what it guarantees."""

from baton.sandbox.running import Outcome, Sandbox, SandboxError

__all__ = ["Outcome", "Sandbox", "SandboxError"]
