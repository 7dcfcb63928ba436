"""What each page shows. Each function in `PAGES` returns the values for the template of the same name."""

import math
from collections.abc import Callable
from operator import attrgetter
from statistics import fmean
from typing import Any

from grpo.errors import InputError
from grpo.reporting.charts import Chart, Line, overall_sections, slice_sections, without_empty
from grpo.reporting.logs import weigh_differently
from grpo.rollout.metrics import finite_mean
from grpo.view import held_out, queries
from grpo.view import suspects as rules
from grpo.view.texts import excerpt, python_pattern
from grpo.view.visit import Visit

Values = dict[str, Any]
MAX_LISTED_IMAGES = 256  # a step's page embeds every image that it lists
RANKINGS: dict[str, Callable[[held_out.Pair], float]] = {
    "difference": attrgetter("difference"),
    "first": lambda pair: pair.first["score"],
    "second": lambda pair: pair.second["score"],
}


def curves(visit: Visit) -> Values:
    logs = [run.logs for run in visit.runs]
    by = visit.address.by
    if not by:
        return {"sections": overall_sections(logs)}
    queries.one_of(by, [name for run in visit.runs for name in (run.slice_column, *run.data_columns) if name])
    steps = [
        run.logs.steps if by == run.slice_column else queries.slice_log(run.store(held_out=False), by)
        for run in visit.runs
    ]
    evaluations = [
        run.logs.evaluations if by == run.slice_column else queries.slice_log(run.store(held_out=True), by)
        for run in visit.runs
    ]
    return {"sections": slice_sections(logs, steps, evaluations)}


def step(visit: Visit) -> Values:
    before, nearest, after = queries.nearby_steps(visit.store, visit.address.step)
    found = [] if nearest is None else queries.groups_of_step(visit.store, nearest, visit.slice_column)
    for own in found[:MAX_LISTED_IMAGES]:
        own["images"] = visit.run.thumbnails.as_urls((own["prompt_images"] or [])[:1])
    is_whole = nearest is not None and visit.store.has_all_of(nearest)
    scored = sum(own["scored"] for own in found) if is_whole else 0
    mean = sum(own["mean"] * own["scored"] for own in found if own["scored"]) / scored if scored else None
    return {"before": before, "step": nearest, "after": after, "groups": found, "mean": mean}


def group(visit: Visit) -> Values:
    return {"rollouts": list(map(visit.presenter(visit.run).shown, _group_rollouts(visit)))}


def rollouts(visit: Visit) -> Values:
    form = visit.form
    found = queries.search(visit.store, form)
    chart = Chart("Share of each step's rollouts that match", [Line(visit.run.name, 0, found.shares)])
    is_filtered = 0 < found.count < found.total or (form.text and found.total)
    finder = python_pattern(form.text, whole_words=form.whole_words) if form.text else None
    is_in_prompt = form.text and form.within == "prompt"
    answer = "#replies" if form.text and form.within == "replies" else "#completion"
    for rollout in found.rollouts:
        question = rollout["#prompt" if is_in_prompt else "prompt"]
        rollout["#question"] = excerpt(question, finder if is_in_prompt else None, 160)
        rollout["#answer"] = excerpt(rollout[answer] or "", None if is_in_prompt else finder, 300)
    pages = min(math.ceil(found.count / queries.PAGE_SIZE), queries.MAX_PAGE)
    if form.page > max(pages, 1):
        raise InputError(f"There is no page {form.page}, since only {found.count:,} rollouts match. Search again.")
    return {"found": found, "chart": chart if is_filtered else None, "pages": pages}


def prompt(visit: Visit) -> Values:
    if not visit.store.is_held_out:
        raise InputError("Only a held-out prompt can be followed through the evaluations.")
    rollout = _group_rollouts(visit)[0]
    histories = [held_out.follow(visit.run, rollout, run) for run in visit.runs]
    scores = visit.store.functions if weigh_differently([run.logs for run in visit.runs]) else ["reward"]

    def line(index: int, score: str, is_greedy: bool) -> Line:
        means = {
            step: finite_mean(own.get(score) for own in found if own["greedy"] == is_greedy)
            for step, found in histories[index].items()
        }
        return Line(visit.runs[index].name, index, [(step, mean) for step, mean in means.items() if mean is not None])

    charts = [
        Chart(f"{score}, {kind}", [line(index, score, is_greedy) for index in range(len(histories))], has_legend=True)
        for score in scores
        for kind, is_greedy in (("sampled", False), ("greedy", True))
    ]
    presenters = list(map(visit.presenter, visit.runs))
    table = {
        step: [
            presenter.shown(own[step][0]) if step in own else None
            for presenter, own in zip(presenters, histories, strict=True)
        ]
        for step in sorted(set().union(*histories))
    }
    latest = [history[max(history)][0] if history else None for history in histories]
    shown = visit.presenter(visit.run).shown(rollout)
    return {"rollout": shown, "charts": without_empty(charts), "table": table, "in_each_run": latest}


def compare(visit: Visit) -> Values:
    address = visit.address
    sides = _compared_evaluations(visit)
    if sides is None:
        return {}
    scores = visit.comparable_scores
    if not scores:
        raise InputError("These runs share no reward function, so their scores cannot be compared.")
    score = queries.one_of(address.score or scores[0], scores)
    has_only_greedy = not all(side.has_sampled for side in sides)
    is_greedy = address.completions == "greedy" or has_only_greedy
    comparison = held_out.compare(*sides, score, greedy=is_greedy)
    pairs = sorted(comparison.pairs, key=RANKINGS[address.rank], reverse=visit.form.order == "highest")
    pages = math.ceil(len(pairs) / queries.PAGE_SIZE)
    number = min(visit.form.page, max(pages, 1))
    listed = pairs[(number - 1) * queries.PAGE_SIZE :][: queries.PAGE_SIZE]
    for pair in listed:
        pair.second["images"] = visit.run.thumbnails.as_urls((pair.second["prompt_images"] or [])[:1])
    return {
        "sides": sides,
        "is_greedy": is_greedy,
        "pairs": pairs,
        "listed": listed,
        "comparison": comparison,
        "page_number": number,
        "means": [fmean(row["score"] for row in side) for side in zip(*pairs, strict=True)],
        "pages": pages,
    }


def _compared_evaluations(visit: Visit) -> tuple[held_out.Evaluation, held_out.Evaluation] | None:
    """Return the other run's last evaluation, or else this run's first, and then this run's last."""
    own = held_out.evaluations(visit.run)
    if visit.against == visit.address.run:
        return (own[0], own[-1]) if len(own) > 1 else None
    other = held_out.evaluations(visit.runs[visit.against])
    return (other[-1], own[-1]) if other and own else None


def suspects(visit: Visit) -> Values:
    store = visit.run.store(held_out=False)
    scope = queries.slice_condition(store, visit.form.column, visit.form.value)
    sample = rules.take_sample(store, visit.run.logs.weights, visit.slice_column, scope)
    values = {"size": len(sample.rollouts), "rules": rules, "can_tell": rules.can_tell(sample, store.functions)}
    if not sample.rollouts:
        return values
    phrases = rules.rising_phrases(sample, store.functions)
    return values | {
        "phrases": [
            (own, Chart("Share of the rollouts that hold it", [Line(own.text, 1, own.shares)])) for own in phrases
        ],
        "lengths": rules.length_effects(sample, store.functions),
        "disagreements": rules.disagreements(sample, store.functions),
    }


PAGES: dict[str, Callable[[Visit], Values]] = {
    page.__name__: page for page in (curves, step, group, rollouts, prompt, compare, suspects)
}


def _group_rollouts(visit: Visit) -> list[Values]:
    found = queries.group_rollouts(visit.store, visit.address.step, visit.address.group)
    if not found:
        raise InputError("The run has no such group. If it was resumed from an earlier step, the group is gone.")
    return found
