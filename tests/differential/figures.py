"""The figures that the differential tests print; see docs/internals/debug-info-accuracy.md."""


def outcome(fetch):
    if fetch is None:
        return "not in scope"
    return "compiled" if fetch.location else f"no value: {fetch.reason}"


def report(title, counts):
    print(f"\n{title}:")
    for name, count in counts.most_common():
        print(f"{count:9,} {name}")
