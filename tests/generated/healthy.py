"""The checks that ckptfix does no harm to a healthy run."""

from tests.generated.outcome import call_name, summary


def check(run, twin, outcome):
    outcome.check("resume under the hook", run.resume(is_guarded=True).difference_from(twin))
    for with_command in (False, True):
        _check_inspect(run, with_command, outcome)
        _check_verify(run, with_command, outcome)
        _check_repair(run, twin, with_command, outcome)


def _has_lost_verdict(report):
    return any(part.get("verdict") == "lost" for part in (report, *report.get("checkpoints", ())))


def _check_inspect(run, with_command, outcome):
    for action, path in (("inspect", run.checkpoint()), ("inspect RUN", run.folder)):
        output = run.ask("inspect", with_command=with_command, path=path)
        is_wrong = output.has_crashed or _has_lost_verdict(output.report) or (with_command and output.status != 0)
        outcome.check(call_name(action, with_command), summary(output) if is_wrong else None)
        if action == "inspect":
            name = call_name(action, with_command)
            outcome.counts[f"{name}: {output.report.get('verdict')}"] += 1
            warnings = {row["code"] for row in output.report.get("findings", ()) if row["severity"] == "warning"}
            outcome.counts.update(f"{name} warns of {code}" for code in warnings)


def _check_verify(run, with_command, outcome):
    name = call_name("verify", with_command)
    before = run.contents()
    output = run.ask("verify", with_command=with_command)
    verdict = output.report.get("verdict")
    fault = None if verdict in ("proved", "unverified") else summary(output)
    if changed := _changed_file(run, before):
        fault = f"it changes {changed}"
        run.restore(before)
    outcome.check(name, fault)
    outcome.counts[f"{name}: {verdict}"] += 1


def _check_repair(run, twin, with_command, outcome):
    """The run is known to resume to the bit, so it needs another resume only if a byte of it has changed."""
    before = run.contents()
    for action, path in (("repair", run.checkpoint()), ("repair RUN", run.folder)):
        output = run.ask("repair", with_command=with_command, path=path)
        fault = summary(output) if output.has_crashed else None
        if changed := _changed_file(run, before):
            resume = run.resume().difference_from(twin) or "it still resumes to the bit"
            fault = f"it changes {changed} ({summary(output)}), and then {resume}"
            run.restore(before)
        outcome.check(call_name(action, with_command), fault)


def _changed_file(run, before):
    after = run.contents()
    return max((name for name in before.keys() | after.keys() if before.get(name) != after.get(name)), default=None)
