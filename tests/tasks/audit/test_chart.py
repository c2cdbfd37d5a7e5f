from mpcnet.tasks.audit import chart


def test_any_name_is_drawn_as_text():
    names = [r"$\frac{ and $", "年齢 \U0001f600", "a\nb\0", "x" * 900 + "7", "same", "same"]
    panel = chart.Bars("for $^$", "value", names, [1e12, -3, 0, 2e-9, 1, 1])
    assert chart.draw([panel, chart.Bars("", "", ["a"], [0], ["abstain"])]).startswith(b"\x89PNG")
    (axes,) = chart.figure([panel]).axes
    drawn = [label.get_text() for label in axes.get_yticklabels()]
    assert drawn == [*names[:2], "a b ", "x" * 20 + "…" + "x" * 18 + "7", "same", "same"]
    assert [bar.get_width() for bar in axes.patches] == panel.values
