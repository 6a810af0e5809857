from edgenas.core.sections import Matrix, Section
from edgenas.report.render import print_sections, render_markdown

MATRIX = Matrix("Errors", ["[bold]a|b", "c"], [[3, 0, 1], [0, 0, 0]], "True", "Output", "Recall")


def test_render_markdown_draws_a_matrix_with_escaped_labels():
    lines = render_markdown([MATRIX]).splitlines()
    assert r"| True / Output | \[bold\]a\|b | c | all others | Recall |" in lines
    assert r"| \[bold\]a\|b | 3 | 0 | 1 | 75% |" in lines
    assert "| c | 0 | 0 | 0 | n/a |" in lines


def test_print_sections_interprets_no_markup_or_control_characters(capsys):
    print_sections([MATRIX, Section("[red]\x1b", [("name", "\x1b[2J")], note="[dim]\x1b")])
    output = capsys.readouterr().out
    assert output.count("[bold]a|b") == 2
    assert "\x1b" not in output
    assert r"[red]\x1b" in output and r"[dim]\x1b" in output
