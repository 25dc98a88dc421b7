"""A LoRA run's replicas are sent no base weights, so each must be right from the files and one adapter alone."""

import reference
from backend_suite import start
from engine_suite import change_adapter
from harness import baton, settings
from saved_runs import export


def test_a_starting_adapter_reaches_a_replacement_replica_and_a_fleet_that_resumes(model_folder, tmp_path):
    backend, _ = start(model_folder(), lora={"rank": 4})
    change_adapter(backend)
    started = export(backend, tmp_path / "start")
    train = {"steps": 10_000, "lr": 0.01, "prompts_per_step": 2}
    sections = {"lora": {"adapter": str(started / "adapter")}, "checkpoint": {"every": 2}, "episodes": {"keep": None}}
    with baton("train", settings(tmp_path, model_folder(), train=train, **sections)) as run:
        run.wait_for_steps(3)
        assert "LoRA unmerged" in run.output
        for count, title in enumerate(("RolloutActor", "TrainActor"), 1):
            run.children(title)[0].kill()
            run.wait_for(f"(restart {count} of")
            run.wait_for_steps(3)
    assert max(line["logprob_error/max"] for line in reference.records(tmp_path / "run/metrics.jsonl")) < 1e-4
    first = reference.records(tmp_path / "run/episodes/000001.jsonl")
    assert reference.sgd_step(reference.load(started), first, 0)[0] < 1e-4
    assert reference.sgd_step(reference.load(model_folder()), first, 0)[0] > 0.05
