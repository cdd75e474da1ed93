"""Each workload, run once through `run(graph, input)`, with its result checked."""

from benchmarks.workloads import STEPS, text


def require(is_right, problem):
    if not is_right:
        raise SystemExit(f"Wrong result: {problem}")


def said(result):
    return [each["content"] if isinstance(each, dict) else each.content for each in result["messages"]]


async def count(run):
    require((result := await run("loop", {"n": 0})) == {"n": STEPS}, result)


async def talk(run, steps=200, **options):
    result = await run("growing", {"steps": steps, "messages": []}, **options)
    require(said(result) == [text(n) for n in range(steps)], "the messages differ")


async def ask(run):
    found = said(await run("agent", {"messages": [{"role": "user", "content": "Add five squares."}]}))
    require(len(found) == 12 and found[-1] == "55", found)


async def fan(run, width):
    result = await run("fan_out", {"width": width})
    require(result == {"width": width, "total": sum(range(width))}, result)
