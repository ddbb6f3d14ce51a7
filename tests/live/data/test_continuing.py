"""A resumed run is compared with its twin that was never stopped, or else with the script's own resume."""

import random
import shutil
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch

from ckptfix.core import position
from tests import support
from tests.live.data import train as script
from tests.live.data.conftest import UNCHECKED

EXACT = {
    "shuffled": [],
    "unprepared": ["--unprepared"],
    "accumulation": ["--accumulation", 2, "--samples", 18],
    "gradients that nothing zeroes": ["--clips_unheld"],
    "gradients that are zeroed before a step": ["--clips_unheld", "--zeroes"],
    "short last batch": ["--samples", 9],
    "workers": ["--workers", 2],
    "seeded epochs": ["--seeds_epochs"],
    "seeded epochs, unprepared": ["--seeds_epochs", "--unprepared", "--sampler", "by epoch"],
    **{name: ["--sampler", name] for name in ("buckets", "seeded buckets", "generator", "by epoch", "seedable")},
    "unprepared generator": ["--sampler", "generator", "--unprepared"],
    **{
        name: ["--loop", name]
        for name in (
            *("with_progress_bar", "by_steps", "restarting_its_iterator"),
            *("never_restoring_its_epoch", "skipping_by_its_counter", "skipping_in_a_method"),
            *("skipping_from_the_first_epoch", "on_few_lines", "through_a_logger", "with_a_method_for_each_step"),
        )
    },
    "skipping, with workers": ["--loop", "skipping_by_its_counter", "--workers", 1],
    "skipping, with buckets": ["--loop", "skipping_from_the_first_epoch", "--sampler", "buckets"],
    "skipping, unprepared": ["--loop", "skipping_by_its_counter", "--unprepared"],
    "restarting, unprepared": ["--loop", "restarting_its_iterator", "--unprepared"],
    "evaluating_first": ["--loop", "evaluating_first"],
    "validating at the top": ["--loop", "validating_at_the_top"],
    "drawing before its loop": ["--loop", "drawing_before_its_loop"],
    "seeding after each epoch": ["--loop", "seeding_after_each_epoch"],
    "a generator in a partial": ["--loop", "with_a_partial_collate"],
    "Sobol noise": ["--loop", "with_sobol_noise"],
}


def in_parts(train, flags, stops):
    parts = [train(*flags, "--stop_at", stop) for stop in (*stops, 0)]
    return {"seen": [batch for part in parts for batch in part["seen"]], "weights": parts[-1]["weights"]}


@pytest.mark.parametrize("name", EXACT)
def test_a_run_that_is_stopped_again_and_again_equals_its_twin(train, twin, capsys, name):
    """With five steps an epoch, it stops after a first batch, twice in one epoch, and on each side of a last batch."""
    assert in_parts(train, EXACT[name], (1, 6, 9, 10)) == twin(*EXACT[name])
    said = [line for line in capsys.readouterr().err.splitlines() if "restored" not in line and "ckptfix" in line]
    batches, per_step = (9, 2) if name == "accumulation" else (5, 1)
    assert [line.removesuffix(UNCHECKED) for line in said] == [
        *(f"ckptfix: step {step}: continuing at batch {step % 5 * per_step + 1} of {batches}" for step in (1, 6, 9)),
        "ckptfix: step 10: continuing at batch 1 of the next epoch",
    ]


@pytest.mark.gpu
def test_the_devices_generator_goes_on_too(train, twin, device):
    assert in_parts(train, ["--device", device], (7,)) == twin("--device", device)


def test_a_pass_that_an_earlier_run_of_the_process_left_open_does_not_count(train, twin, monkeypatch):
    left_open = []

    def taking_one_batch(run):
        left_open.append(iter(run.loader))
        next(left_open[0])

    monkeypatch.setattr(script, "by_steps", taking_one_batch)
    train("--loop", "by_steps", "--output_dir", "earlier")
    assert in_parts(train, [], (1,)) == twin()


def test_without_the_hook_the_script_is_not_exact(train, twin):
    train("--stop_at", 7, guard=False)
    assert train(guard=False)["seen"] != twin()["seen"][7:]


@pytest.mark.parametrize("step", [7, 10])
def test_numbers_that_the_script_draws_after_its_save_are_allowed_for(train, twin, step):
    train("--validates", "--stop_at", step, "--ends_with", "another step")
    assert train("--validates")["weights"] == twin("--validates")["weights"]


@pytest.mark.parametrize(
    ("flags", "caveat"), [([], "; the script has drawn another `scale` for this epoch"), (["--seeds_epochs"], "")]
)
def test_what_the_script_draws_once_an_epoch_is_compared(train, capsys, flags, caveat):
    train("--loop", "drawing_by_epoch", "--stop_at", 7, *flags)
    train("--loop", "drawing_by_epoch", *flags)
    assert f"continuing at batch 3 of 5{caveat or UNCHECKED}\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("step", "ending"),
    [(7, "3 of 5; the script trains in train mode, and did in eval mode"), (5, f"1 of the next epoch{UNCHECKED}")],
)
def test_the_mode_that_the_script_left_its_model_in_is_compared(train, capsys, step, ending):
    train("--loop", "staying_in_eval_mode", "--stop_at", step)
    train("--loop", "staying_in_eval_mode")
    assert f"continuing at batch {ending}\n" in capsys.readouterr().err


@pytest.mark.parametrize(("step", "is_told"), [(2, False), (7, True)])
def test_a_layer_that_the_script_froze_on_the_way_is_compared(train, capsys, step, is_told):
    train("--loop", "freezing_once", "--stop_at", step)
    train("--loop", "freezing_once")
    assert ("has other frozen layers" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize("holder", ["closure", "module", "nested object", "partial"])
def test_a_generator_goes_on_wherever_the_script_holds_it(train, twin, monkeypatch, holder):
    def drawing(run):
        def closed_over(generator):
            return lambda: generator.random()

        if holder == "module":
            monkeypatch.setattr(support, "NOISE", random.Random(5), raising=False)
        run.parts = {"noise": [random.Random(5)]}
        draw = {
            "closure": closed_over(random.Random(5)),
            "module": lambda: support.NOISE.random(),
            "nested object": lambda: run.parts["noise"][0].random(),
            "partial": partial(random.Random.random, random.Random(5)),
        }[holder]
        for _epoch in run.epochs():
            for batch in run.loader:
                if run.train(batch | {"x": batch["x"] + draw()}):
                    break

    monkeypatch.setattr(script, "counting", drawing)
    assert in_parts(train, [], (7, 10)) == twin()


def test_a_dataset_that_counts_its_calls_is_told_of(train, capsys, monkeypatch):
    def counting_calls(self, index, real=script.Crops.__getitem__):
        self.calls += 1
        return real(self, index)

    monkeypatch.setattr(script.Crops, "__getitem__", counting_calls)
    train("--stop_at", 7)
    train()
    assert "`dataset.calls` changes with each batch" in capsys.readouterr().err


def shuffling_in_place(self, index, real=script.Crops.__getitem__):
    tags = self.tags[index % 2]
    random.shuffle(tags)
    return real(self, index)


def shuffling_a_copy(self, index, real=script.Crops.__getitem__):
    tags = self.tags[index % 2][:]
    random.shuffle(tags)
    return real(self, index)


@pytest.mark.parametrize("getter", [shuffling_in_place, shuffling_a_copy])
def test_a_dataset_that_changes_its_samples_in_place_is_told_of(train, capsys, monkeypatch, getter):
    monkeypatch.setattr(script.Crops, "tags", [["a", "b"], ["c", "d"]], raising=False)
    monkeypatch.setattr(script.Crops, "__getitem__", getter)
    train("--stop_at", 3)
    train()
    assert ("`dataset.tags` changes with each batch" in capsys.readouterr().err) == (getter is shuffling_in_place)


@pytest.mark.parametrize("step", [7, 10])
def test_what_the_script_draws_only_because_it_stops_is_taken_back(train, twin, step):
    flags = "--loop", "validating_after_a_stop"
    assert in_parts(train, flags, (step,)) == twin(*flags)


def test_a_dataset_that_changes_after_the_saved_epoch_is_told_of(train, capsys):
    train("--loop", "shifting_after_each_epoch", "--stop_at", 5, "--ends_with", "another step")
    assert not support.Report("inspect", "out/checkpoint-5")["checkpoint"]["data"]["exact"]
    train("--loop", "shifting_after_each_epoch")
    assert "of the next epoch; the next batch has other values" in capsys.readouterr().err


def test_a_number_that_is_drawn_every_few_batches_is_told_of(train, capsys):
    train("--loop", "keeping_a_scale", "--stop_at", 7)
    train("--loop", "keeping_a_scale")
    assert "keeps a random `scale` for several batches" in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "is_told"), [([3], True), ([4], False), ([1, "--ends_with", "another step"], True)])
def test_a_save_between_two_steps_on_one_batch_is_told_of(train, capsys, flags, is_told):
    train("--loop", "repeating_each_batch", "--stop_at", *flags)
    train("--loop", "repeating_each_batch")
    assert ("between two steps on one batch" in capsys.readouterr().err) == is_told


def test_a_list_that_counts_the_batches_keeps_the_data_as_it_is(train, capsys):
    train("--loop", "counting_its_losses", "--stop_at", 7)
    train("--loop", "counting_its_losses")
    assert "since the script's `len(losses)` is 0, and was 1" in capsys.readouterr().err


def test_a_loop_that_saves_before_it_takes_its_batch_equals_its_twin(train, twin):
    flags = "--loop", "saving_at_the_top"
    assert in_parts(train, flags, (3, 3, 5, 7)) == twin(*flags)


def test_the_persistent_workers_of_a_validation_draw_their_seed_only_once(train, twin):
    flags = "--loop", "validating_with_persistent_workers", "--steps", 17
    assert in_parts(train, flags, (3, 7, 8, 12)) == twin(*flags)


def test_a_preview_that_would_be_drawn_again_is_told_of(train, capsys):
    train("--loop", "previewing_once_an_epoch", "--stop_at", 7)
    train("--loop", "previewing_once_an_epoch")
    assert "under its flag `was_shown`" in capsys.readouterr().err


def test_a_save_with_gradients_that_the_script_throws_away_is_exact(train):
    whole = train("--loop", "dropping_its_last_gradients")
    for step in (2, 3):
        shutil.rmtree(f"out/checkpoint-{step}")
    assert train("--loop", "dropping_its_last_gradients") == {"seen": whole["seen"][5:], "weights": whole["weights"]}


@pytest.mark.parametrize(("sampler", "is_told"), [("buckets", True), ("shuffled", False)])
def test_a_preview_that_shuffles_the_samplers_lists_is_told_of(train, capsys, sampler, is_told):
    flags = "--loop", "previewing_its_own_data", "--sampler", sampler, "--unprepared"
    train(*flags, "--stop_at", 7, "--ends_with", "another step")
    train(*flags)
    assert ("begins other passes over its loader" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize(("step", "is_told"), [(5, False), (7, False), (10, True)])
def test_a_validation_that_is_due_after_the_save_is_foreseen(train, capsys, step, is_told):
    train("--loop", "validating_every_second_epoch", "--stop_at", step)
    train("--loop", "validating_every_second_epoch")
    assert ("it was stopped before its next step" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize("loop", ["scoring_inline", "scoring_in_a_function"])
def test_a_pass_over_any_loader_after_the_save_is_foreseen(train, capsys, loop):
    train("--loop", loop, "--stop_at", 5)
    train("--loop", loop)
    assert "it was stopped before its next step" in capsys.readouterr().err


def test_a_validation_that_draws_from_a_generator_before_that_is_restored_is_told_of(train, capsys):
    train("--loop", "validating_at_the_top", "--validates", "--stop_at", 5)
    train("--loop", "validating_at_the_top", "--validates")
    assert "a validation may have drawn from `dataset.transforms" in capsys.readouterr().err


def test_inspect_says_if_the_script_ended_its_epoch_before_the_next_batch(train):
    train("--loop", "capping_its_epochs", "--stop_at", 5)
    assert "ended its epoch before" in str(support.Report("inspect", "out/checkpoint-3")["checkpoint"]["data"])
    assert "ended its epoch before" not in str(support.Report("inspect", "out/checkpoint-2")["checkpoint"]["data"])


def test_a_rate_that_is_changed_after_the_save_is_told_of(train, capsys):
    train("--loop", "decaying_after_its_save", "--stop_at", 7)
    assert not support.Report("inspect", "out/checkpoint-7")["checkpoint"]["data"]["exact"]
    train("--loop", "decaying_after_its_save")
    assert "['lr']` after its save, and a resume misses that" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("loop", "step", "told"),
    [
        ("mining_hard_samples", 7, "changed its sampler's weights"),
        ("changing_its_decay_after_an_epoch", 10, "['weight_decay']` after its save"),
        ("mixing_with_the_batch_before", 7, "carries `before` from step to step"),
        ("carrying_a_hidden_state", 7, "carries `hidden` from step to step"),
        ("growing_at_one_step", 7, "has changed `size` at an earlier step"),
        ("scheduling_by_the_epochs_loss", 7, "carries `total` from step to step"),
        ("capping_its_epochs", 7, "works out that it is in epoch 1, after a save in 2"),
        ("for_the_steps_left", 7, "trains with `index`, which its loop has started again"),
        ("caching_its_samples", 3, "fills `cache` as it trains"),
        ("for_three_more_epochs", 7, "counts its epochs anew, so its length"),
    ],
)
def test_what_differs_only_later_is_told_of(train, capsys, loop, step, told):
    train("--loop", loop, "--stop_at", step)
    train("--loop", loop)
    assert told in capsys.readouterr().err


@pytest.mark.parametrize("loop", ["for_the_epochs_left", "for_the_epochs_left_inline"])
@pytest.mark.parametrize("step", [4, 9])
def test_a_script_that_counts_the_epochs_left_is_not_cut_short(train, capsys, loop, step):
    train("--loop", loop, "--stop_at", step)
    assert len(train("--loop", loop)["seen"]) == 14 - step
    assert "how many whole epochs are left" in capsys.readouterr().err


def test_whatever_changes_the_first_loss_is_told_of(train, capsys):
    train("--loop", "with_a_hidden_count", "--stop_at", 7, "--ends_with", "another step")
    train("--loop", "with_a_hidden_count")
    assert "batch 3 of 5; this step has another loss than it had" in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "ending"), [([], UNCHECKED), (["--ends_with", "another step"], "")])
def test_the_hook_says_if_it_had_no_step_to_compare_with(train, capsys, flags, ending):
    train("--stop_at", 7, *flags)
    train()
    assert f"continuing at batch 3 of 5{ending}\n" in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "is_exact"), [([], False), (["--sampler", "in order"], True)])
def test_a_script_that_finds_its_own_place_hears_whether_its_first_step_is_the_same(
    train, twin, monkeypatch, capsys, flags, is_exact
):
    def skipping(run):
        for epoch in run.epochs():
            for batch in script.skip_first_batches(run.loader, run.step - epoch * run.per_epoch):
                run.noise.manual_seed(run.step)
                if run.train(batch):
                    return

    monkeypatch.setattr(script, "counting", skipping)
    monkeypatch.setattr(script.Crops, "__getitem__", lambda _, index: {"index": index, "x": torch.ones(4) * index})
    train(*flags, "--stop_at", 7, "--ends_with", "another step")
    assert (train(*flags)["weights"] == twin(*flags)["weights"]) == is_exact
    told = "This step has the loss that it had" if is_exact else "so the resume is not exact"
    assert told in capsys.readouterr().err


def test_steps_that_only_wind_a_scheduler_forward_are_not_taken_for_the_first(train, twin, monkeypatch, capsys):
    def winding(run, real=script.counting):
        run.scheduler = torch.optim.lr_scheduler.LambdaLR(run.optimizer.optimizer, lambda _: 1.0)
        for _ in range(run.step):
            run.optimizer.step()
            run.scheduler.step()
        real(run)

    monkeypatch.setattr(script, "counting", winding)
    train("--stop_at", 7, "--ends_with", "another step")
    assert train()["weights"] == twin()["weights"]
    said = capsys.readouterr().err
    assert (said.endswith("continuing at batch 3 of 5\n"), "warning" in said, "not exact" in said) == (
        True,
        False,
        False,
    )


def test_inspect_names_a_scheduler_that_accelerate_does_not_save(train, monkeypatch):
    def scheduling(run, real=script.counting):
        run.scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(run.optimizer.optimizer)
        run.scheduler.step(1.0)
        real(run)

    monkeypatch.setattr(script, "counting", scheduling)
    train("--stop_at", 7)
    assert "doesn't save the script's scheduler" in str(support.Report("inspect", "out/checkpoint-7")["checkpoint"])


def test_a_count_that_the_script_saves_before_it_adds_to_it_is_told_of(train, capsys):
    train("--loop", "counting_after_its_save", "--stop_at", 7, "--ends_with", "another step")
    train("--loop", "counting_after_its_save")
    assert "saves before it adds to `step`, which is now one behind" in capsys.readouterr().err


def test_a_stop_before_those_numbers_are_recorded_is_told(train, capsys):
    train("--validates", "--stop_at", 7)
    train("--validates")
    assert "batch 3 of 5; it was stopped before its next step" in capsys.readouterr().err


@pytest.mark.parametrize("sampler", ["shuffled", "buckets"])
def test_an_unseeded_run_goes_on_as_it_would_have(train, capsys, sampler):
    whole = train("--unseeded", "--sampler", sampler)
    for step in range(8, 13):
        shutil.rmtree(f"out/checkpoint-{step}")
    assert train("--unseeded", "--sampler", sampler) == {"seen": whole["seen"][7:], "weights": whole["weights"]}
    assert "the script sets no seed" in capsys.readouterr().err


def test_only_the_first_batch_and_the_next_are_decoded_on_the_way(train):
    train("--samples", 40, "--stop_at", 11)
    script.DECODED.clear()
    train("--samples", 40)
    assert len(script.DECODED) == 2 * 3  # accelerate fetches the third ahead.


@pytest.mark.parametrize(
    ("before", "after", "told"),
    [
        (["--workers", 2], [], "augmentations in the workers differ until this epoch ends"),
        (["--workers", 2, "--persistent"], [], "augmentations in the workers differ from here on"),
        (["--workers", 2], ["--workers", 1], "the number or kind of workers has changed"),
    ],
)
def test_where_workers_cannot_be_exact_the_samples_still_are(train, twin, monkeypatch, capsys, before, after, told):
    monkeypatch.setattr(position, "LONGEST_REPLAY", 2)
    train(*before, "--stop_at", 7)
    assert train(*before, *after)["seen"] == twin(*before)["seen"][7:]
    assert told in capsys.readouterr().err


@pytest.mark.parametrize("step", [3, 5])
def test_persistent_workers_are_exact_from_their_first_epoch(train, twin, step):
    flags = ["--workers", 2, "--persistent"]
    assert in_parts(train, flags, (step,)) == twin(*flags)


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ([], ["--samples", 9], "the dataset has 9 samples, and had 10"),
        ([], ["--shift", 1], "the same indices give other values"),
        (["--samples", 11, "--batch_size", 3], ["--batch_size", 2], "the batch size is 2, and was 3"),
        (["--clips_unheld"], ["--shift", 1], "the same indices give other values"),
        (["--sampler", "buckets"], ["--shift", 1], "the same indices give other values"),
        (["--sampler", "by epoch", "--workers", 1], ["--shift", 1], "the same indices give other values"),
        (["--loop", "restarting_its_iterator", "--unprepared"], ["--shift", 1], "the same indices give other values"),
        ([], ["--seed", 1], "the seed is 1, and was 0"),
        ([], ["--sampler", "by epoch"], "the sampler doesn't give the recorded order"),
        ([], ["--loop", "by_steps"], "has taken batches by itself, or its loop has changed"),
        (["--sampler", "lazy", "--samples", 40], [], "the sampler doesn't give the recorded order"),
        (["--sampler", "stateful"], [], "the script's sampler keeps its own position"),
        (["--sampler", "stream"], [], "an IterableDataset can't be wound forward"),
        (["--loop", "skipping_with_accelerate"], [], "the script skips batches itself"),
        (["--loop", "skipping_with_islice"], [], "has taken batches by itself, or its loop has changed"),
        (["--loop", "winding_forward"], [], "has taken batches by itself, or its loop has changed"),
        (["--loop", "counting_by_its_bar"], [], "the script counts its batches by `bar.n`"),
        (["--loop", "with_a_counter_of_its_own"], [], "the script's `count` is 0, and was"),
        (["--loop", "adding_its_first_step"], [], "the script allows for a resume itself, with `first`"),
        (["--loop", "adding_its_first_step_later"], [], "the script allows for a resume itself, with `first`"),
        (["--loop", "fetching_before_it_saves"], [], "the script saves between taking a batch and training on it"),
        (["--loop", "with_the_next_epoch"], [], "the script goes on with another epoch"),
        (["--loop", "with_a_cursor"], [], "the same indices give other values"),
        (["--loop", "cycling"], [], "in a way that ckptfix can't follow"),
        (["--loop", "prefetching"], [], "several batches before this epoch's first backward pass"),
        (["--loop", "by_the_loaders_length"], [], "in a way that ckptfix can't follow"),
    ],
)
def test_where_it_is_not_sure_the_data_is_as_without_the_hook(train, capsys, before, after, reason):
    train(*before, "--stop_at", 3 if "cycling" in before else 7)
    shutil.copytree("out", "alone")
    assert train(*before, *after) == train(*before, *after, "--output_dir", "alone", guard=False)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "the data is left as the script has it" in line]
    assert reason in line


def test_a_checkpoint_with_no_record_is_resumed_as_without_the_hook(train, capsys):
    train("--stop_at", 7, guard=False)
    shutil.copytree("out", "alone")
    assert train() == train("--output_dir", "alone", guard=False)
    assert "step 7: the data is left as the script has it, since no position was recorded" in capsys.readouterr().err


def test_a_position_that_an_inexact_resume_led_to_never_shortens_the_run(train):
    train("--stop_at", 3, guard=False)
    train("--steps", 10, "--stop_at", 6)  # This is batch 3 of the script's first epoch, and its name says the second.
    train("--steps", 10)
    assert Path("out/checkpoint-10").exists()


def test_looking_at_the_scripts_variables_neither_keeps_nor_changes_them(train, monkeypatch):
    def deleting(run):
        encoder = torch.nn.Linear(1, 1)
        reference = weakref.ref(encoder)
        for batch in run.loader:
            run.train(batch)
        del encoder
        assert reference() is None

    def keeping_its_arguments(run):
        arguments = locals()
        for batch in run.loader:
            run.train(batch)
        assert arguments == {"run": run}

    for loop in (deleting, keeping_its_arguments):
        monkeypatch.setattr(script, "counting", loop)
        assert len(train("--output_dir", loop.__name__)["seen"]) == 5


def test_the_script_gets_its_own_enumerate_back(train):
    train("--stop_at", 7)
    train()
    assert "enumerate" not in vars(script)
