"""The training loop. The step is the user's, or one of those in step/builtin.py."""

from collections.abc import Callable

from baton.controller.run import Run
from baton.controller.session import Session
from baton.controller.signals import Stopped
from baton.errors import RolledBack, StepFailed, StepRefused


def train_to_the_end(run: Run, step: Callable[[Session], None]) -> None:
    session = Session._driven_by_the_loop(run)
    while True:
        run.resume()  # from the newest checkpoint, or from the beginning
        try:
            run.evaluate_if_due()
            while run.version < run.last_step:
                run.begin_step()
                with session._in_step_function():
                    step(session)  # draw, sample, train
                run.end_step()  # record, evaluate, save
            return run.finish()
        except RolledBack:
            continue  # a trainer was lost or the run collapsed, and a new fleet holds the last checkpoint
        except (Stopped, StepFailed, StepRefused):
            run.save_before_leaving()
            raise
        except Exception:
            run.wait_for_save()
            raise
