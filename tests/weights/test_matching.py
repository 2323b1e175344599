"""`load_weights`: which name goes where, and what the report says."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import torchkeep as tk
from tests.runs import contents
from tests.sameness import assert_same

WRAPPERS = ["module", "_orig_mod", "_forward_module", "_checkpoint_wrapped_module"]
HEAD = {"head.weight", "head.bias"}


def named(**children):
    return nn.Sequential(OrderedDict(children))


def classifier(classes=10, body="backbone"):
    model = named(**{body: named(stem=nn.Linear(4, 6), norm=nn.BatchNorm1d(6))}, head=nn.Linear(6, classes))
    nn.init.normal_(model[0].norm.weight)
    model(torch.randn(8, 4))
    return model


def under(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def assert_holds(model, source):
    assert_same(list(model.state_dict().values()), list(source.state_dict().values()))


def assert_loads(model, source, expected, **options):
    report = tk.load_weights(model, source, **options)
    assert_holds(model, expected)
    assert not (report.missing or report.unexpected or report.mismatched), report
    return report


def refused(error, model, source, **options):
    """The message, once the model is seen to be as it was."""
    before = contents(model)
    with pytest.raises(error) as raised:
        tk.load_weights(model, source, **options)
    assert_same(contents(model), before)
    return str(raised.value)


@pytest.fixture
def saved(tmp_path):
    def save(value, **options):
        torch.save(value, tmp_path / "theirs.pth", **options)
        return tmp_path / "theirs.pth"

    return save


@pytest.mark.parametrize("wrapper", [*WRAPPERS, "module._orig_mod", "module.module", "_forward_module.module"])
@pytest.mark.parametrize("place", ["{w}.backbone.{rest}", "backbone.{w}.{rest}", "{w}.backbone.{w}.{rest}"])
def test_wrappers_in_the_file_are_undone_at_any_depth(saved, wrapper, place):
    source = classifier()
    weights = {place.format(w=wrapper, rest=name): value for name, value in source.backbone.state_dict().items()}
    weights |= under(f"{wrapper}.head." if place.startswith("{w}") else "head.", source.head)
    assert set(assert_loads(classifier(), saved(weights), source).loaded) == set(source.state_dict())


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod."])
@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda m: torch.compile(m, backend="eager"), checkpoint_wrapper])
def test_wrappers_in_the_model_are_undone_at_any_depth(saved, wrap, prefix):
    source, model = classifier(), classifier()
    model.backbone.stem = wrap(model.backbone.stem)
    report = assert_loads(wrap(model), saved(under(prefix, source)), source)
    assert set(report.loaded) == set(source.state_dict())


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.module."])
@pytest.mark.parametrize("child", WRAPPERS)
@pytest.mark.parametrize("alone", [True, False])
def test_a_real_child_with_a_wrapper_s_name_is_left_alone(saved, child, prefix, alone):
    def build():
        inner = named(fc=nn.Linear(3, 3), **{child: named(fc=nn.Linear(3, 3))})
        return named(**{child: inner}, **({} if alone else {"fc": nn.Linear(3, 3)}))

    source = build()
    assert set(assert_loads(build(), saved(under(prefix, source)), source).loaded) == set(source.state_dict())


@pytest.mark.parametrize("strict", [True, False])
def test_no_match_is_an_error_that_suggests_the_rename(saved, strict):
    source, model = named(encoder=classifier()), named(backbone=classifier())
    path = saved({"state_dict": under("module.", source)})
    message = refused(tk.MismatchError, model, path, strict=strict)
    assert "rename={'encoder': 'backbone'}" in message
    assert str(path) in message
    assert_loads(model, path, source, rename={"encoder": "backbone"})


@pytest.mark.parametrize(("theirs", "ours"), [("generator", ""), ("", "generator"), ("a.b", "c")])
def test_a_prefix_on_one_side_is_suggested_and_never_guessed(theirs, ours):
    source = classifier()
    model = named(**{ours: classifier()}) if ours else classifier()
    weights = under(theirs and theirs + ".", source)
    assert f"rename={ {theirs: ours} }" in refused(tk.MismatchError, model, weights, strict=False)
    assert_loads(model, weights, source, rename={theirs: ours})


def test_a_partial_match_suggests_the_rename_for_the_rest():
    weights = classifier(body="encoder").state_dict()
    assert "rename={'encoder': 'backbone'}" in refused(tk.MismatchError, classifier(), weights)
    assert set(tk.load_weights(classifier(), weights, strict=False).loaded) == HEAD


def test_no_rename_is_suggested_against_the_shapes():
    weights = named(encoder=nn.Linear(5, 7)).state_dict()
    assert "'encoder': 'backbone'" not in refused(tk.MismatchError, named(backbone=nn.Linear(2, 3)), weights)


def test_another_head_is_an_error_with_both_shapes(saved):
    message = refused(tk.MismatchError, classifier(10), saved(classifier(1000).state_dict()))
    assert all(words in message for words in ("head", "(1000, 6)", "(10, 6)", "strict=False"))


def test_a_lenient_load_leaves_the_head_and_reports_it(saved):
    source, model = classifier(1000), classifier(10)
    head = contents(model.head)
    report = tk.load_weights(model, saved(source.state_dict()), strict=False)
    assert_holds(model.backbone, source.backbone)
    assert_same(contents(model.head), head)
    assert set(report.mismatched) == HEAD
    assert "(1000, 6)" in report.mismatched["head.weight"]
    assert set(report.loaded) == set(model.state_dict()) - HEAD


def test_a_shape_that_would_broadcast_does_not_fit():
    assert "(1, 3)" in refused(tk.MismatchError, nn.Linear(3, 3, bias=False), {"weight": torch.ones(1, 3)})


def test_missing_and_unexpected_names_are_errors_or_else_folded_in_the_report(saved):
    model = classifier()
    decoder = nn.Sequential(*(nn.Linear(2, 2) for _ in range(40)))
    path = saved(named(backbone=classifier().backbone, decoder=decoder).state_dict())
    message = refused(tk.MismatchError, model, path)
    assert "head" in message and "decoder" in message
    report = tk.load_weights(model, path, strict=False)
    assert (set(report.missing), set(report.unexpected)) == (HEAD, set(under("decoder.", decoder)))
    assert "decoder.*" in str(report) and str(path) in str(report)
    assert len(str(report).splitlines()) < 8


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("prefix", ["", "module."])
def test_an_old_weight_norm_loads_into_a_parametrised_one(saved, prefix):
    source = named(conv=nn.utils.weight_norm(nn.Conv1d(2, 3, 2)))
    model = named(conv=nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 2)))
    report = tk.load_weights(model, saved(under(prefix, source)))
    batch = torch.randn(2, 2, 5)
    assert torch.equal(model(batch), source(batch))
    assert not (report.missing or report.unexpected)


def test_batchnorm_loads_without_its_counter(saved):
    source = classifier()
    weights = {name: value for name, value in source.state_dict().items() if "num_batches" not in name}
    assert_loads(classifier(), saved(weights), source)


def tied():
    model = named(embedding=nn.Embedding(7, 3), head=nn.Linear(3, 7, bias=False))
    model.head.weight = model.embedding.weight
    return model


@pytest.mark.parametrize("names", [["embedding.weight"], ["head.weight"], ["embedding.weight", "head.weight"]])
def test_a_tied_weight_loads_from_any_of_its_names(saved, names):
    source, model = tied(), tied()
    assert_loads(model, saved({name: source.state_dict()[name] for name in names}), source)
    assert model.head.weight is model.embedding.weight


@pytest.mark.parametrize("order", [("model", "ema"), ("ema", "model"), ("state_dict_ema", "state_dict")])
def test_the_model_is_taken_over_its_ema_and_the_report_says_so(saved, order):
    sources = {name: classifier() for name in order}
    plain, ema = sorted(order, key=lambda name: "ema" in name)
    path = saved({name: source.state_dict() for name, source in sources.items()})
    assert any(ema in note for note in assert_loads(classifier(), path, sources[plain]).notes)
    assert_loads(classifier(), path, sources[ema], part=ema)


def test_two_equally_good_entries_are_an_error_that_lists_them(saved):
    path = saved({"student": classifier().state_dict(), "teacher": classifier().state_dict()})
    message = refused(tk.MismatchError, classifier(), path, strict=False)
    assert all(word in message for word in ("student", "teacher", "part="))


def test_of_two_entries_the_one_that_fits_is_taken(saved):
    source = classifier()
    assert_loads(classifier(), saved({"netD": tied().state_dict(), "netG": source.state_dict()}), source)


def test_part_is_a_path_into_the_file_and_into_the_names(saved):
    first, second = classifier(), classifier()
    weights = under("model.", first) | under("model_ema.", second)
    path = saved({"state_dict": weights, "extra": {"best": second.state_dict()}})
    assert_loads(classifier(), path, first, part="state_dict.model")
    assert_loads(classifier(), path, second, part="state_dict.model_ema")
    assert_loads(classifier(), path, second, part="extra.best")
    assert "state_dict" in refused(tk.TorchkeepError, classifier(), path, part="absent")


def test_an_averaged_model_loads_into_the_plain_one(saved):
    averaged = torch.optim.swa_utils.AveragedModel(classifier())
    assert_loads(classifier(), saved({"ema": averaged.state_dict()}), averaged.module, part="ema")
    again = torch.optim.swa_utils.AveragedModel(classifier())
    assert_loads(again, saved(averaged.state_dict()), averaged)


def test_an_averaged_model_takes_the_average_that_is_beside_the_model(saved):
    averaged, again = (torch.optim.swa_utils.AveragedModel(classifier()) for _ in range(2))
    assert_loads(again, saved({"model": classifier().state_dict(), "ema": averaged.state_dict()}), averaged)


@pytest.mark.parametrize("layout", ["entry", "prefix", "whole"])
def test_an_averaged_model_is_exported_as_the_plain_one(layout, saved, tmp_path):
    averaged = torch.optim.swa_utils.AveragedModel(classifier())
    stored, part = {
        "entry": ({"model": classifier().state_dict(), "ema": averaged.state_dict()}, "ema"),
        "prefix": (named(model=classifier(), ema=averaged).state_dict(), "ema"),
        "whole": (averaged.state_dict(), None),
    }[layout]
    source = saved(stored)
    converted = tk.convert(source, tmp_path / "converted.pt", part=part)
    mean = tk.average([source, source], tmp_path / "mean.pt", part=part)
    for path in (converted, mean):
        assert_same(dict(torch.load(path)), dict(averaged.module.state_dict()))


def test_a_model_that_holds_an_averaged_one_is_exported_whole(saved, tmp_path):
    model = named(net=classifier(), ema=torch.optim.swa_utils.AveragedModel(classifier()))
    converted = tk.convert(saved(model.state_dict()), tmp_path / "converted.pt")
    assert list(torch.load(converted)) == list(model.state_dict())


@pytest.mark.parametrize(
    "rename",
    [
        {"encoder": "backbone"},
        {"encoder.": "backbone."},
        {"module.encoder": "backbone"},
        {"module.encoder": "module.backbone"},
        {"encoder": "nowhere", "encoder.stem": "backbone.stem", "encoder.norm": "backbone.norm"},
        lambda name: name.replace("encoder", "backbone"),
    ],
)
def test_a_rename_has_many_spellings(saved, rename):
    source = classifier(body="encoder")
    assert_loads(classifier(), saved(under("module.", source)), source, rename=rename)


def test_a_rename_covers_whole_segments_and_can_swap():
    source, model = (named(a=nn.Linear(2, 2), b=nn.Linear(2, 2), ab=nn.Linear(2, 2)) for _ in range(2))
    assert_loads(model, source.state_dict(), nn.Sequential(source.b, source.a, source.ab), rename={"a": "b", "b": "a"})


@pytest.mark.parametrize("rename", [{"loss": None}, lambda name: None if name.startswith("loss") else name])
def test_a_rename_to_none_drops_the_name(rename):
    source = classifier()
    assert_loads(classifier(), source.state_dict() | {"loss.scale": torch.ones(2)}, source, rename=rename)


@pytest.mark.parametrize("rename", [{"spare": "head"}, lambda name: name.replace("spare", "head")])
def test_two_names_on_one_target_are_an_error(rename):
    weights = classifier().state_dict() | under("spare.", nn.Linear(6, 10))
    message = refused(tk.MismatchError, classifier(), weights, rename=rename, strict=False)
    assert "spare." in message and "head." in message


@pytest.mark.parametrize(
    "choice",
    [
        {"only": "backbone"},
        {"only": ["backbone.stem", "*.norm"]},
        {"only": ("back*",)},
        {"skip": "head"},
        {"skip": ["head.*"]},
        {"only": "*", "skip": "head"},
    ],
)
def test_strictness_covers_just_what_only_and_skip_select(saved, choice):
    source, model = classifier(1000, body="encoder"), classifier(10)
    head = contents(model.head)
    report = tk.load_weights(model, saved(under("module.", source)), rename={"encoder": "backbone"}, **choice)
    assert_holds(model.backbone, source.encoder)
    assert_same(contents(model.head), head)
    assert set(report.loaded) == set(model.state_dict()) - HEAD
    assert not (report.missing or report.mismatched)


def test_what_is_selected_must_still_be_there():
    weights = classifier().state_dict()
    assert "backbon" in refused(tk.TorchkeepError, classifier(), weights, only="backbon")
    del weights["backbone.stem.bias"]
    assert "backbone.stem.bias" in refused(tk.MismatchError, classifier(), weights, only="backbone")


def test_a_cast_is_noted_and_the_parameters_stay_the_same_objects(saved):
    source, model = classifier(), classifier().bfloat16()
    weight, generator = model.head.weight, torch.get_rng_state()
    report = tk.load_weights(model, saved(source.state_dict()))
    assert_holds(model, source.bfloat16())
    assert any("cast from float32 to bfloat16" in note for note in report.notes)
    assert model.head.weight is weight and weight.requires_grad and model.training
    assert torch.equal(torch.get_rng_state(), generator)


def test_layouts_in_memory_do_not_matter(saved):
    source, model = nn.Conv2d(3, 4, 2), nn.Conv2d(3, 4, 2)
    tk.load_weights(model.to(memory_format=torch.channels_last), saved(source.state_dict()))
    assert_holds(model, source)
    assert_loads(nn.Conv2d(3, 4, 2), saved(model.state_dict()), source)
    flat, linear = torch.randn(40), nn.Linear(3, 2)
    tk.load_weights(linear, saved({"weight": flat[5:11].view(3, 2).T, "bias": flat[20::10]}))
    assert torch.equal(linear.weight, flat[5:11].view(3, 2).T) and torch.equal(linear.bias, flat[20::10])


class Labelled(nn.Linear):
    labels = None

    def get_extra_state(self):
        return {"labels": self.labels}

    def set_extra_state(self, state):
        self.labels = state["labels"]


def test_lazy_layers_and_extra_state_load_as_in_torch(saved):
    source, model = named(a=nn.Linear(3, 2), b=Labelled(2, 2)), named(a=nn.LazyLinear(2), b=Labelled(2, 2))
    source.b.labels = ["cat", "dog"]
    assert_loads(model, saved({"model": source.state_dict()}), source)


@pytest.mark.parametrize("options", [{"rename": "head"}, {"rename": {"head": 3}}, {"only": 3}, {"skip": [None]}])
def test_a_wrong_argument_is_named(options):
    assert next(iter(options)) in refused(tk.UsageError, classifier(), classifier().state_dict(), **options)


def test_swapped_arguments_are_refused(saved):
    with pytest.raises(tk.UsageError):
        tk.load_weights(saved(classifier().state_dict()), classifier())


def test_different_values_for_a_tied_weight_are_an_error():
    untied, tied = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    tied[1].weight = tied[0].weight
    with pytest.raises(tk.MismatchError, match=r"ties 0\.weight to 1\.weight"):
        tk.load_weights(tied, untied.state_dict())
    tk.load_weights(tied, untied.state_dict(), skip="1.weight")
    assert torch.equal(tied[1].weight, untied[0].weight)


def test_a_misfit_of_the_model_s_entry_is_not_mended_from_another_entry():
    source = {"model": nn.Linear(4, 2).state_dict(), "discriminator": nn.Linear(4, 10).state_dict()}
    with pytest.raises(tk.MismatchError, match=r"file \(2, 4\), model \(10, 4\)"):
        tk.load_weights(nn.Linear(4, 10), source)


def test_only_other_models_are_offered_as_parts():
    model = nn.Linear(2, 2)
    source = {"model": model.state_dict(), "ema": model.state_dict(), "data": {"order": torch.arange(4)}}
    assert tk.load_weights(model, source).notes == ["the file also has ema, which part= can choose"]
