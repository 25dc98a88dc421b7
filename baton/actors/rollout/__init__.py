"""The rollout side: engines, episodes and the HTTP endpoint. Private."""
