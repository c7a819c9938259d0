import hypothesis


def examples(usual, **more):
    """For a property that needs more or fewer examples than 100. It grows and shrinks with the profile."""
    return hypothesis.settings(max_examples=max(2, usual * hypothesis.settings.default.max_examples // 100), **more)
