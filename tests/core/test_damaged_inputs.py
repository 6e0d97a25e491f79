"""What fuzzing found, and forms in which people's tools save a file."""

import io
import json
import zipfile
from dataclasses import replace
from importlib import import_module
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from places import ROOT
from safetensors.torch import load, save

from oneiro import OneiroError
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.config.recipes import read_recipe
from oneiro.core.files import read_json
from oneiro.core.records import from_plain
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.flags import read_flags
from oneiro.data.label_file import Label
from oneiro.data.starts import Starts
from oneiro.nn.dinov2 import POSITIONS

TABLE, DATA = "meta/episodes/chunk-000/file-000.parquet", "data/chunk-000/file-000.parquet"
WEIGHTS, TRANSITIONS = "model.safetensors", "world/transitions.safetensors"
STATISTICS = "policy/assets/cloned/norm_stats.json"
FIRST_QUANTILE = "norm_stats", "actions", "q01", 0


@pytest.fixture(scope="module")
def fuzzing():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return import_module("fuzzing")


def cell(column, value, every=False):
    def change(path):
        table = pq.read_table(path)
        cells = [value] * len(table) if every else [value, *table[column].to_pylist()[1:]]
        place = table.column_names.index(column)
        pq.write_table(table.set_column(place, column, pa.array(cells)), path)

    return change


def key(*keys, to):
    def change(path):
        holder = content = json.loads(path.read_text())
        for name in keys[:-1]:
            holder = holder[name]
        holder[keys[-1]] = to
        path.write_text(json.dumps(content))

    return change


def swap(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


def text(content):
    return lambda path: path.write_text(content)


def saved(array):
    return lambda path: np.save(path, array)


def member(name, array):
    return lambda path: np.savez(path, **dict(np.load(path)) | {name: array})


def tensor(name, changed):
    def change(path):
        tensors = load(path.read_bytes())
        path.write_bytes(save(tensors | {name: changed(tensors[name]).contiguous()}))

    return change


def claim_terabytes(path):
    header = io.BytesIO()
    described = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, described)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("t0.npy", header.getvalue())


def ragged(path):
    rows = pq.read_table(path).to_pydict()
    rows["action"][1].append(rows["action"][0].pop())
    pq.write_table(pa.table(rows), path)


FAULTS = {
    "starts": [
        ("starts.parquet", cell("kind", "INITIAL"), "'kind'"),
        ("starts.parquet", cell("instruction", None), "'instruction'"),
        ("starts.parquet", cell("step", -1), "'step'"),
        ("starts.parquet", cell("state", [0.0], every=True), "'state' must hold 8"),
        ("starts.parquet", cell("actions", [1e39] * 28), "'actions' must hold finite"),
        ("starts.parquet", cell("cell", None), "'cell'"),
        ("starts.parquet", cell("cell_row", -1), "'cell_row'"),
        ("starts.parquet", cell("frames", b"x"), "'frames'"),
        ("starts.parquet", swap(b"task 1", b"task 7"), "checksum"),
    ],
    "keyframes": [
        ("meta.npz", member("states", np.full((3, 8), 1e39)), "'states' must hold finite"),
        ("meta.npz", member("t0", np.full(3, 2**63, np.uint64)), "'t0' must hold whole"),
        ("meta.npz", member("tcell", np.full(3, 2**30, "<u4").view("<U1")), "can't decode"),
        ("meta.npz", claim_terabytes, "'t0' is pickled or cut short"),
    ],
    "pictures-and-actions": [
        ("actions.npy", swap(b"}", b" "), "does not begin as a .npy"),
        ("actions.npy", saved(np.full((2, 7), 1e39)), "action 0 is NaN or infinite"),
    ],
    "init-states": [("tensor.pruned_init", swap(b"PK\x03\x04", b""), "damaged")],
    "v3-metadata": [
        (layout.INFO, key("features", "action", "shape", to=[10**7]), "65,536 numbers"),
        (layout.INFO, key("features", "action", "shape", to=[0]), "1 to 65,536"),
        (layout.TASKS, cell("task", None), "task 0 has no text"),
        (TABLE, cell(layout.SCENE_NUMBER, None), "seed and scene"),
        (layout.ORIGIN, key("max_steps", to=0), "max_steps"),
    ],
    "rows": [
        (DATA, cell("action", {"a": 1}, every=True), "damaged"),
        (DATA, ragged, "equally many numbers"),
    ],
    "recipes": [
        ("train.toml", text("seed = " + "9" * 5000), "not valid TOML"),
        ("train.toml", text("seed = " + "[" * 5000), "64 deep"),
        ("train.toml", text("a" + ".a" * 2000 + " = 1"), "64 deep"),
        ("train.toml", text(f"extends = '{'x' * 5000}'"), "There is no recipe"),
        ("train.toml", text("seed = 0.5"), "whole number"),
    ],
    "models": [
        ("world.json", key("max_steps", to=10**400), "'max_steps' has more than 64 bits"),
        ("world.json", swap(b'"fit": {', b'"fit": {"a": %b,' % (b"[" * 600 + b"]" * 600)), "deep"),
        ("policy.json", key("spec", "action", "rest", 0, to=float("nan")), "finite"),
    ],
    "labels": [(layout.LABELS, key("labels", 1, "episode", to="two"), "'labels[1].episode'")],
    "runs": [
        ("metrics.jsonl", swap(b'"iteration"', b'"other"'), "line 1 has no iteration"),
        ("metrics.jsonl", text("[" * 5000 + "\n"), "line 1 is damaged"),
    ],
    "results": [
        ("new.json", key("success_interval", to=[0.5]), "two numbers"),
        ("new.json", key("success", to=1), "'success' disagrees with its outcomes"),
    ],
    "encoder": [
        ("config.json", key("num_attention_heads", to=3), "must divide"),
        ("config.json", key("patch_size", to=-1), "patch_size is -1"),
        ("config.json", key("mlp_ratio", to=1e308), "mlp_ratio is"),
        (WEIGHTS, tensor(POSITIONS, lambda table: table[:, :1]), "[1, 1, 8], not"),
        (WEIGHTS, tensor(POSITIONS, torch.sum), "is [], not"),
    ],
    "tokenizers": [("tokenizer.json", key("model", "unk_token", to="?"), "cannot spell")],
    "latent-world": [
        (TRANSITIONS, tensor("remaining", lambda rows: rows * 2**40), "episodes are not"),
        (TRANSITIONS, tensor("events", lambda events: events + 2), "episodes are not"),
        (TRANSITIONS, tensor("latents", lambda t: (t * torch.nan).to(torch.float8_e4m3fn)), "NaN"),
    ],
    "pi05": [(STATISTICS, key(*FIRST_QUANTILE, to=10**400), "does not hold stat")],
}


@pytest.mark.parametrize(
    ("kind", "name", "change", "said"),
    [pytest.param(k, *fault, id=f"{k}-{n}") for k in FAULTS for n, fault in enumerate(FAULTS[k])],
)
def test_a_damaged_file_is_refused_by_name(fuzzing, tmp_path, kind, name, change, said):
    target = fuzzing.TARGETS[kind]
    target.write(tmp_path)
    change(tmp_path / name)
    verdict, message = fuzzing.judged(target, tmp_path, None)
    assert verdict == "refused", message
    assert str(tmp_path / name) in message
    assert said in message


@pytest.mark.slow
def test_a_little_fuzzing_of_every_kind_finds_no_fault(fuzzing, tmp_path):
    for kind, target in fuzzing.TARGETS.items():
        (folder := tmp_path / kind).mkdir()
        target.write(folder)
        assert fuzzing.judged(target, folder, None) == ("read", ""), kind
        chance, verdicts = Random(0), set()
        for path in chance.choices(target.paths(folder), k=10):
            whole = path.read_bytes()
            path.write_bytes(fuzzing.damaged(path.name, whole, chance)[0] or b"")
            verdicts.add(fuzzing.judged(target, folder, None)[0])
            path.write_bytes(whole)
        assert verdicts - {"read"} == {"refused"}, kind


@pytest.mark.parametrize("option", ["tokenizer", "statistics"])
def test_a_policys_file_in_the_home_of_an_unknown_user_is_refused(fuzzing, tmp_path, option):
    (target := fuzzing.TARGETS["pi05"]).write(tmp_path)
    key("vla", option, to="~nobody-at-all/x/y")(tmp_path / "policy/policy.json")
    verdict, message = fuzzing.judged(target, tmp_path, None)
    assert verdict == "refused", message
    assert f"--vla.{option}" in message


def test_half_a_surrogate_pair_is_replaced_and_a_whole_one_kept(tmp_path):
    (path := tmp_path / "any.json").write_text('{"\\ud800": ["a\\udc00", "\\ud83d\\ude00", 0.1]}')
    assert read_json(path) == {"?": ["a?", "😀", 0.1]}


def test_starts_from_before_cells_and_checksums_still_open(fuzzing, tmp_path):
    fuzzing.TARGETS["starts"].write(tmp_path)
    before, path = Starts(tmp_path).take([0, 1]), tmp_path / "starts.parquet"
    pq.write_table(pq.read_table(path).drop_columns(["cell", "cell_row"]), path)
    after = Starts(tmp_path).take([0, 1])
    assert fuzzing.comparable(after) == fuzzing.comparable(replace(before, cells=()))


def test_a_recipe_may_spell_choices_and_whole_numbers_otherwise(tmp_path):
    lines = "iterations = 1e3", "policy = '~nobody-at-all/x'", "grpo.loss.ratio = 'Token'"
    (path := tmp_path / "my.toml").write_text("\n".join(lines))
    found = from_plain(TrainSettings, read_recipe(str(path), "train")[1], path)
    assert (repr(found.iterations), found.grpo.loss.ratio) == ("1000", "token")
    assert found.policy == tmp_path / "~nobody-at-all/x"


def test_flags_as_numpy_and_excel_save_them(tmp_path):
    path, flags = tmp_path / layout.FLAGS, [n % 3 == 0 for n in range(12)]
    for table in (flags, list(enumerate(flags))):
        np.savetxt(path, table, delimiter=",")
        assert read_flags(path, 12) == flags
    path.write_text("sep=;\n1;0\n0;1\n")
    assert read_flags(path, 2) == [True, False]
    path.write_text("1\n5e-01\n")
    with pytest.raises(OneiroError, match="line 2: '5e-01' is not a flag"):
        read_flags(path, 2)


def test_labels_whose_numbers_all_have_a_point(fuzzing, tmp_path):
    fuzzing.TARGETS["labels"].write(tmp_path)
    path = tmp_path / layout.LABELS
    path.write_text(json.dumps(json.loads(path.read_text(), parse_int=float)))
    found = replace(Dataset(tmp_path).labels[0], hash=None)
    assert repr(found) == repr(Label(0, True, 3, {"drop": (1, 2)}))
