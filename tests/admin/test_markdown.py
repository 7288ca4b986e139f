from harness_site.ui.markdown import markdown


def test_a_table_is_a_table():
    assert "<td><em>b</em></td>" in markdown("| a |\n|---|\n| *b* |")


def test_tables_that_ask_for_a_million_cells_are_shown_as_written():
    text = ("|a" * 200 + "\n" + "|-" * 200 + "\n" + "<\n" * 300 + "\n") * 20
    assert markdown(text) == f'<pre class="code">{text.replace("<", "&lt;")}</pre>'
