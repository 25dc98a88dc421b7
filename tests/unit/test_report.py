"""The report, from run folders of every kind, and in a real browser."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import pytest
from harness import ROOT
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from baton import cli
from baton.errors import BatonError, ConfigError
from baton.report.choosing import Wanted
from baton.report.curves import charts
from baton.report.page import write_report
from baton.report.timeline import timeline
from baton.report.tokens import split

OLD_RUN = ROOT / "tests/fixtures/format-1/run"
WORDS = Tokenizer.from_file(str(OLD_RUN / "model/tokenizer.json"))
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
HOSTILE = "\"'></title></pre></svg><script>document.title='owned'</script><img src=x onerror=document.title='owned'>{{7*7}}<!--"


class Tree(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self._builder = TreeBuilder()
        self.feed(html)
        self.root = self._builder.close()

    def handle_starttag(self, tag, attrs):
        self._builder.start(tag, dict(attrs))
        if tag in ("meta", "img"):
            self._builder.end(tag)

    def handle_endtag(self, tag):
        self._builder.end(tag)

    def handle_data(self, data):
        self._builder.data(data)


def text(element):
    return "".join(element.itertext())


def marks(element):
    return [text(mark) for mark in element.iter("mark")]


def sequence(*turns):
    """Given and sampled texts, in turn."""
    parts = [WORDS.encode(turn).ids for turn in turns]
    ids, mask = [t for part in parts for t in part], [i % 2 for i, part in enumerate(parts) for _ in part]
    return {"token_ids": ids, "loss_mask": mask, "logprobs": [-0.5] * len(ids), "versions": [0] * len(ids)}


def episode(*turns, **changes):
    messages = [{"role": ("user", "assistant")[i % 2], "content": turn} for i, turn in enumerate(turns)]
    record = {"step": 1, "row": 0, "group": 0, "index": 0, "finish_reason": "stop", "ending": "stop", "error": None}
    record |= {"turns": len(turns) // 2, "scores": {}, "extras": {}, "dropped": None, "reward": 1.0, "advantage": 1.0}
    return record | {"messages": messages, "sequences": [sequence(*turns)]} | changes


def make_run(folder, episodes=(), model=OLD_RUN / "model", **files):
    (folder / "episodes").mkdir(parents=True)
    (folder / "run.json").write_text('{"format": 1}')
    (folder / "config.yaml").write_text(json.dumps({"output_dir": "runs/a", "model": {"name": str(model)}}))
    for name, records in (files | {"episodes/000001": episodes}).items():
        if records:
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder


def page(folder, **options):
    return Tree(write_report(folder, **options)[0].read_text()).root


def in_browser(path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    command = [BROWSER, *flags.split(), *["--no-sandbox"] * (os.geteuid() == 0), f"--user-data-dir={path}.profile"]
    done = subprocess.run(
        [*command, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120, check=True
    )
    return Tree(done.stdout).root


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_in_a_browser_hostile_text_stays_text_even_without_the_pages_policy(tmp_path):
    named = {"scores": {HOSTILE[:40]: 1}, "extras": {"why": HOSTILE}, "error": HOSTILE, "ending": HOSTILE}
    episodes = [
        episode(HOSTILE, HOSTILE, HOSTILE, "\n\x00\u202e日本", **named),
        episode(HOSTILE, "b", group=1, dropped=HOSTILE),
    ]
    metrics = [{"step": 1, "reward/mean": 1, f"scores/{HOSTILE}": 2, HOSTILE: 3, "time/step": 2, "time/train": 1}]
    events = [{"step": 1, "kind": HOSTILE, "message": HOSTILE + "\ud800"}]
    folder = make_run(tmp_path / "<i>run", episodes, metrics=metrics, events=events)
    (folder / "config.yaml").write_text(json.dumps({"model": {"name": HOSTILE}, "train": {"steps": HOSTILE}}))
    path, _ = write_report(folder, tmp_path / "page.html", WORDS)
    html, policies = re.subn(
        '<meta http-equiv="Content-Security-Policy" content="default-src \'none\';.*', "", path.read_text()
    )
    assert policies == 1
    assert not re.search(r"url\(|@import", html)
    probe = "<script>document.body.id = [...document.querySelectorAll('article mark, rect')].every(e => e.getBoundingClientRect().height > 0)</script>"
    path.write_text(html.replace("</body>", f"{probe}</body>"))

    root = in_browser(path)
    assert text(root.find("head/title")) == "<i>run · Baton"
    assert root.find("body").get("id") == "true"  # so scripts do run here, and tokens and bars are drawn
    assert [len(list(root.iter(tag))) for tag in ("script", "img", "i")] == [1, 0, 0]
    assert not [name for element in root.iter() for name in element.attrib if name.startswith(("on", "src", "href"))]
    assert "".join(marks(root.find(".//article"))) == HOSTILE + "\n␀\ufffd日本"
    assert text(root.find(".//div[@class='prompt']")) == HOSTILE
    assert text(root.find(".//section[@id='events']//pre")) == HOSTILE + "\ufffd"


def test_the_command_opens_an_old_run_without_torch_or_ray(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "baton", "report", OLD_RUN, "-o", tmp_path / "page.html"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not {"torch", "ray", "transformers", "mlflow"} & imported
    root = Tree((tmp_path / "page.html").read_text()).root
    assert {"Reward", "Loss"} <= {text(caption) for caption in root.iter("figcaption")}
    assert ["Y", "c", "J", "␖", "␋", ":"] in [marks(card) for card in root.iter("article")]
    assert "finished" in text(root.find(".//h1"))


def test_exactly_the_sampled_tokens_are_marked_and_characters_stay_whole(tmp_path):
    talk = episode("What is", "a😀é", " tool says ", " twelve")
    talk["sequences"].append(sequence("Summary", "z"))
    card = page(make_run(tmp_path, [talk])).find(".//article")
    assert marks(card) == ["a", "😀", "é", " twelve", "z"]
    assert [mark.get("title") for mark in card.iter("mark")][:2] == ["p 0.61", "4 tokens, p 0.14"]
    assert [text(span) for span in card.findall(".//span[@class='context']")] == [" tool says ", "Summary"]
    cut = WORDS.encode("a😀").ids[:-1]
    assert [piece for _, piece in split(WORDS, cut, 0, len(cut))] == ["a", "\ufffd"]


def test_a_tokenizer_that_drops_the_first_space_keeps_the_others():
    words = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    words.pre_tokenizer, words.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    assert [piece for _, piece in split(words, [0, 1, 0], 1, 3)] == [" two", " one"]


def test_episodes_are_ranked_and_those_left_out_say_why(tmp_path):
    outcomes = [(0.0, -1.0), (None, 0.0), (1.0, 1.0)]
    episodes = [episode("q", "a", group=g, advantage=0.0, dropped="flat" if g == 4 else None) for g in range(5)]
    episodes += [episode("q", "a", group=5, reward=reward, advantage=advantage) for reward, advantage in outcomes]
    episodes.append(episode(group=5, reward=None, advantage=0.0, sequences=[], error="reset failed"))
    cards = list(page(make_run(tmp_path, episodes)).iter("article"))
    assert [card.get("class") for card in cards] == ["up", "down", "out", "out", "level", "out"]
    for index, words in {0: "+1.00", 2: "unscored", 3: "reset failed", 5: "dropped: flat"}.items():
        assert words in text(cards[index])


def test_an_unfinished_runs_tokenizer_is_found_or_named_or_done_without(tmp_path):
    folder = make_run(tmp_path / "runs/a", [episode("q", "ab", "more", "c")], model="start")
    root = page(folder)
    assert marks(root.find(".//article")) == ["ab\n", "c\n"]
    assert "--tokenizer" in text(root.find(".//p[@class='note']"))
    assert marks(page(folder, tokenizer=OLD_RUN / "model").find(".//article")) == ["a", "b", "c"]
    shutil.copytree(OLD_RUN / "model", tmp_path / "start")  # relative to where the run was started
    assert marks(page(folder).find(".//article")) == ["a", "b", "c"]


def test_a_run_that_has_just_begun_or_has_crashed_gets_a_page(tmp_path):
    folder = make_run(tmp_path)
    (folder / ".owner").write_text("{}")
    assert "running" in text(page(folder).find(".//h1"))
    os.utime(folder / ".owner", (0, 0))
    (folder / "metrics.jsonl").write_text(
        '{"step": 1, "loss": 2, "kl": null}\n\0\0\n{"step": 2, "loss": 1e30}\n{"step": 3, "lo'
    )
    (folder / "episodes/000001.jsonl").write_text('{"step": 1}\n')
    (folder / "eval.jsonl").mkdir()
    root = page(folder)
    assert "unfinished" in text(root.find(".//h1"))
    assert [len(line.get("points").split()) for line in root.iter("polyline")] == [2]
    assert [text(note).split()[0] for note in root.findall(".//p[@class='note']")] == [
        "metrics.jsonl",
        "eval.jsonl",
        "episodes/000001.jsonl",
    ]


def test_a_huge_run_gets_a_small_page_that_keeps_every_turn_and_spike(tmp_path):
    long = episode("p" * 3000, "A", "o" * 3000, "B", "o" * 3000, "x" * 3000 + "Z")
    metrics = [
        {"step": step, "loss": 50 * (step == 7777), "time/step": 2, "time/train": 1} for step in range(1, 20_001)
    ]
    events = [{"step": step, "kind": "warning", "message": "w" * 3000} for step in range(1000)]
    folder = make_run(tmp_path, [long | {"group": i // 12} for i in range(48)], metrics=metrics, events=events)
    root = page(folder)
    assert (folder / "report.html").stat().st_size < 700_000
    assert [len(list(root.iter(tag))) for tag in ("article", "tr")] == [24, 100]
    assert re.fullmatch("ABx+Z", "".join(marks(root.find(".//article"))))
    ((line,),) = (chart.lines for chart in charts({"loss": {m["step"]: m["loss"] for m in metrics}})[0])
    assert (len(line.points), max(point.high for point in line.points)) == (150, 50)


def test_only_the_start_of_an_episode_file_is_read(tmp_path, monkeypatch):
    episodes = [episode("q", "a", index=i) for i in range(5)]
    folder, size = make_run(tmp_path, episodes), len(json.dumps(episodes[0])) + 1
    monkeypatch.setattr("baton.report.choosing._BYTES_READ", 2 * size)
    assert len(list(page(folder).iter("article"))) == 2
    monkeypatch.setattr("baton.report.choosing._BYTES_READ", size - 1)
    assert "has no whole episode" in write_report(folder)[1][0]


def test_error_bars_and_the_timeline_stand_where_the_numbers_say():
    (chart,), _ = charts({"eval/reward/mean": {0: 0.25, 4: 0.5}, "eval/reward/stderr": {0: 0.125, 4: 0.25}})
    assert [(p.step, p.low, p.high) for p in chart.lines[0].points] == [(0, 0.125, 0.375), (4, 0.25, 0.75)]
    assert chart.y(0.75) < chart.y(0.125)
    times = {"step": 10, "wait_for_rollouts": 6, "train": 3, "weight_sync": 1, "rollout_idle": 4}
    found = timeline(
        {f"time/{name}": {1: t, 2: t} for name, t in times.items()} | {"rollout-0/engine/busy": {1: 9, 2: 5}}
    )
    assert [[(bar.start, bar.seconds) for bar in lane.bars] for lane in found.lanes] == [
        [(6, 3), (9, 1), (16, 3), (19, 1)],
        [(0, 6), (10, 6)],
        [(0, 6), (10, 5)],
    ]


def given(*turns, **changes):
    record = episode(*turns, row=None, reward=None, advantage=0.0) | changes
    (tokens,) = record["sequences"]
    tokens |= {"logprobs": [0.0] * len(tokens["token_ids"]), "versions": [-1] * len(tokens["token_ids"])}
    return record


def drawn(root, within=".//section[@id='curves']"):
    """The metrics of each chart that shows without a click, by its title."""
    figures = root.findall(f"{within}/div/figure")
    return {text(f.find("figcaption")): [line.get("data-metric") for line in f.iter("g")] for f in figures}


def test_a_supervised_run_shows_its_losses_and_its_given_tokens_as_trained(tmp_path):
    times = {"time/step": 2, "time/train": 1}
    metrics = [
        {"step": step, "loss": 3 - step, "reward/mean": None, "episodes/unscored": 2, **times} for step in (1, 2)
    ]
    held_out = [{"step": 0, "eval/loss": 4}, {"step": 2, "eval/loss": 1.5}]
    episodes = [given("q", "ab"), given("q", "c", group=1, advantage=None)]
    root = page(make_run(tmp_path, episodes, metrics=metrics, eval=held_out))
    assert drawn(root) == {"Loss": ["loss", "eval/loss"]}
    headlines = [" ".join(text(line).split()) for line in root.find(".//div[@class='headlines']")]
    assert headlines[:2] == ["Training loss2 → 1", "Held-out loss4 → 1.5"]
    assert [lane.get("aria-label") for lane in root.findall(".//div[@class='lanes']/svg")] == ["Trainers"]
    cards = list(root.iter("article"))
    assert [(card.get("class"), text(card.find("header")).strip(), marks(card)) for card in cards] == [
        ("trained", "given", ["a", "b"]),
        ("trained", "given", ["c"]),
    ]
    assert not any(mark.get("title") for mark in root.iter("mark"))
    assert [text(title).split() for title in root.iter("h3")] == [["Group", "0"], ["Group", "1"]]


def test_in_distillation_an_episode_needs_no_reward_to_be_trained(tmp_path):
    episodes = [episode("q", "a", reward=None, advantage=value) for value in (0.0, -0.5)]
    episodes.append(episode("q", "a", reward=None, advantage=0.0, error="It broke."))
    files = {"metrics": [{"step": 1, "teacher_kl": 0.5}], "eval": [{"step": 1, "eval/teacher_kl": 0.75}]}
    root = page(make_run(tmp_path, episodes, **files))
    assert drawn(root) == {"KL to the teacher": ["teacher_kl", "eval/teacher_kl"]}
    assert [card.get("class") for card in root.iter("article")] == ["trained", "down", "out"]


def test_a_group_of_which_a_step_used_one_episode_shows_that_one_first(tmp_path):
    many = [episode("q", "a", index=i, reward=float(i), dropped=None if i == 5 else "unused") for i in range(20)]
    root = page(make_run(tmp_path, [*many, episode("q", "b", group=1), episode("q", "c", group=2, dropped="unused")]))
    groups = root.findall(".//div[@class='group']")
    assert [[card.get("class") for card in group.iter("article")] for group in groups] == [
        ["up"] + ["out"] * 7,
        ["up"],
        ["out"],
    ]
    assert ["dropped" in text(group.find("h3")) for group in groups] == [False, False, True]


def test_the_users_own_metrics_get_curves_whatever_their_names_and_values(tmp_path):
    own = {"dpo/margin": 0.5, "level": 0, "eval/win rate %": True, "größe": -1e200}
    metrics = [{"step": 1, "lr": 0.1, "note": "text", "vast": 10**400}, {"step": 1} | own, {"step": 2, "größe": 1e200}]
    assert drawn(page(make_run(tmp_path, metrics=metrics))) == {name: [name] for name in own}


def mixture(folder, task="code", lr=0.1, shift=0.0):
    """Its first 20 groups are math, and only one episode was cut off."""
    outcomes = [("math", 0.0, "stop"), ("math", 1.0, "stop")] * 20 + [(task, 0.5, "stop"), (task, 0.0, "length")]
    outcomes += [(task, None, "exception"), (task, 1.0, "stop")]
    episodes = [
        episode("q", f"e{i}", task=name, group=i // 2, index=i, reward=reward, ending=ending)
        for i, (name, reward, ending) in enumerate(outcomes)
    ]
    names = ["reward/mean", "tasks/mine", "tasks/math/reward/mean", "tasks/math/scores/exact"]
    metrics = [{"step": step} | {name: step * i + shift for i, name in enumerate(names, 1)} for step in (1, 2)]
    metrics[0] |= {"tasks/math/groups/share": 1.0, f"tasks/{task}/groups/share": 0.0}
    metrics[1] |= {f"tasks/{task}/reward/mean": 0.5, f"tasks/{task}/episodes/count": 4}
    metrics[1] |= {"tasks/math/groups/share": 0.75, f"tasks/{task}/groups/share": 0.25}
    names = ["eval/reward/mean", "eval/math/reward/mean", "eval/math/aime/reward/mean", "eval/math/aime/reward/stderr"]
    make_run(folder, episodes, metrics=metrics, eval=[{"step": 2} | dict.fromkeys(names, 0.25)])
    config = {
        "model": {"name": str(OLD_RUN / "model")},
        "train": {"lr": lr},
        "tasks": {"math": {}, task: {"weight": 2}},
    }
    (folder / "config.yaml").write_text(json.dumps(config | {"output_dir": str(folder)}))
    return folder


def test_each_task_and_held_out_set_has_its_curves_apart_from_the_whole_runs(tmp_path):
    root = page(mixture(tmp_path))
    assert drawn(root) == {"Reward": ["reward/mean", "eval/reward/mean"], "tasks/mine": ["tasks/mine"]}
    side_by_side = drawn(root, ".//section[@id='tasks']")
    assert side_by_side["Reward by task"] == ["tasks/math/reward/mean", "tasks/code/reward/mean"]
    assert side_by_side["Held-out reward by task or set"] == ["eval/math/reward/mean", "eval/math/aime/reward/mean"]
    assert {text(part.find("summary")): drawn(part, ".") for part in root.findall(".//details[@class='part']")} == {
        "math": {"Reward": ["tasks/math/reward/mean", "eval/math/reward/mean"], "Scores": ["tasks/math/scores/exact"]},
        "code": {"Reward": ["tasks/code/reward/mean"]},
        "math/aime": {"Reward": ["eval/math/aime/reward/mean"]},
    }
    share = root.find(".//g[@data-metric='tasks/code/groups/share']")
    assert [text(point) for point in share.findall("circle")] == ["step 1: 0", "step 2: 0.25"]
    assert root.find(".//g[@data-metric='eval/math/aime/reward/mean']/path[@class='error']") is not None


def test_a_held_out_set_takes_no_training_metric_from_its_task_whatever_its_name(tmp_path):
    metrics = [{"step": 1, "tasks/math/reward/mean": 1, "tasks/math/scores/exact": 2}]
    root = page(make_run(tmp_path, metrics=metrics, eval=[{"step": 1, "eval/math/scores/reward/mean": 3}]))
    assert [drawn(part, ".") for part in root.findall(".//details[@class='part']")] == [
        {"Reward": ["tasks/math/reward/mean"], "Scores": ["tasks/math/scores/exact"]},
        {"Reward": ["eval/math/scores/reward/mean"]},
    ]


def differences(root):
    return {text(row[0]): [text(cell) for cell in row[1:]] for row in root.findall(".//*[@id='differences']//tr")}


def test_two_runs_share_their_axes_and_only_the_keys_that_differ_are_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    first, second = mixture(tmp_path / "a"), mixture(tmp_path / "b", "sql", lr=0.2, shift=1.0)
    assert cli.main(["report", str(first), str(second)]) == 0
    root = Tree((first / "compare.html").read_text()).root
    own, other = root.findall(".//g[@data-metric='reward/mean']")
    assert (own.get("class"), other.get("class")) == ("c1", "c1 compared")
    assert own.findall("circle")[1].get("cy") == other.findall("circle")[0].get("cy")  # both are 2
    assert [text(point) for point in other.findall("circle")] == ["b, step 1: 2", "b, step 2: 3"]
    assert "tasks/sql/reward/mean" in drawn(root, ".//section[@id='tasks']")["Reward by task"]
    assert differences(root) == {
        "Key": ["a", "b"],
        "train.lr": ["0.1", "0.2"],
        "tasks.code.weight": ["2", "not set"],
        "tasks.sql.weight": ["not set", "2"],
    }


def test_a_key_that_an_old_run_lacks_differs_only_if_it_is_not_the_default(tmp_path):
    newer = make_run(tmp_path / "new")
    config = (OLD_RUN / "config.yaml").read_text().replace("\nrollout:\n", "\nrollout:\n  top_p: 0.9\n  stop: []\n")
    config = config.replace("\ntrain:\n", "\ntrain:\n  betas: [0.9, 0.95]\n")
    (newer / "config.yaml").write_text(config + "loggers: [{name: wandb, args: {}}]\n")
    assert differences(page(OLD_RUN, output=tmp_path / "page.html", other=newer)) == {
        "Key": ["run", "new"],
        "rollout.top_p": ["1.0", "0.9"],
        "train.betas.1": ["0.999", "0.95"],
        "loggers.0.name": ["not set", '"wandb"'],
    }


def test_filters_on_the_command_line_search_every_file_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr("baton.report.choosing._BYTES_READ", 1000)
    folder = mixture(tmp_path)
    (folder / "episodes/000001.jsonl").rename(folder / "episodes/000002.jsonl")
    for step in (1, *range(3, 20)):
        (folder / f"episodes/{step:06d}.jsonl").write_text(json.dumps(episode("q", "a", task="math")) + "\n")

    def shown(flags):
        assert cli.main(["report", str(folder), *flags.split()]) == 0
        return ["".join(marks(card)) for card in Tree((folder / "report.html").read_text()).root.iter("article")]

    assert shown("--task code") == ["e40", "e41", "e43", "e42"]
    assert shown("--ending length") == shown("--task code --max-reward 0") == ["e41"]
    assert shown("--min-reward 0.25 --max-reward 0.75") == ["e40"]
    assert (
        "No episode in the run's files has ending timeout"
        in write_report(folder, wanted=Wanted(ending="timeout"))[1][0]
    )
    mistakes = {
        "Did you mean 'math'": Wanted("maths"),
        "one of stop": Wanted(ending="long"),
        "above": Wanted(None, None, 1, 0),
    }
    for message, wanted in mistakes.items():
        with pytest.raises(ConfigError, match=message):
            write_report(folder, wanted=wanted)


CHOOSING = """<script>
const menus = [...document.querySelectorAll('select')], seen = [];
const shown = selector => [...document.querySelectorAll(selector)].filter(element => element.checkVisibility());
for (const choice of [[0, 0, 0, 0], [1, 0, 0, 0], [0, 2, 0, 0], [0, 2, 2, 0], [0, 0, 0, 2], [2, 0, 1, 3]]) {
  menus.forEach((menu, i) => menu.selectedIndex = choice[i]);
  seen.push([shown('.group').length, shown('article pre').map(text => text.textContent).join(' ')]);
}
document.body.id = JSON.stringify(seen);
</script>"""


@pytest.mark.skipif(BROWSER is None, reason="needs Chromium or Chrome")
def test_in_a_browser_the_menus_filter_episodes_and_the_names_of_tasks_and_runs_stay_text(tmp_path):
    task = HOSTILE[:45] + "</style>"
    path, _ = write_report(mixture(tmp_path / "<i>a", task), other=mixture(tmp_path / "<i>b", HOSTILE))
    html = re.sub('<meta http-equiv="Content-Security-Policy".*', "", path.read_text())
    path.write_text(html.replace("</body>", f"{CHOOSING}</body>"))
    root = in_browser(path)
    assert text(root.find("head/title")) == "<i>a against <i>b · Baton"
    assert [len(list(root.iter(tag))) for tag in ("script", "img", "i")] == [1, 0, 0]
    assert [[text(option) for option in menu] for menu in root.iter("select")] == [
        ["any", task, "math"],
        *[["any", "0", "0.5", "1"]] * 2,
        ["any", "exception", "length", "stop"],
    ]
    assert json.loads(root.find("body").get("id")) == [
        [4, "e1 e0 e40 e41 e3 e2 e43 e42"],
        [2, "e40 e41 e43 e42"],
        [4, "e1 e40 e3 e43"],
        [1, "e40"],
        [1, "e41"],
        [2, "e0 e2"],
    ]


def test_mistakes_are_named(tmp_path):
    folder = make_run(tmp_path / "a")
    with pytest.raises(ConfigError, match=f"has no run.json.*such as {folder}"):
        write_report(tmp_path)
    with pytest.raises(ConfigError, match="is not a folder"):
        write_report(folder / "config.yaml")
    with pytest.raises(ConfigError, match=r"--tokenizer: .* is not a tokenizer"):
        write_report(folder, tokenizer=folder)
    with pytest.raises(ConfigError, match="is a folder"):
        write_report(folder, tmp_path)
    with pytest.raises(BatonError, match=r"Cannot write .*No such file"):
        write_report(folder, tmp_path / "nowhere/page.html")
    (folder / "run.json").write_text('{"format": 2}')
    with pytest.raises(ConfigError, match="Upgrade Baton"):
        write_report(folder)
