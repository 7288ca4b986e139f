"""A change that breaks a file's syntax says so in its result."""

import pytest

from runs.workspace import syntax
from tests.support.file_tools import tools_in

pytestmark = pytest.mark.anyio


@pytest.fixture
def use(tmp_path):
    return tools_in(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "old", "new", "line"),
    [
        ("a.py", "def f():\n    x = 1\n    return x\n", "    return", "   return", 3),
        ("A.PY", "\ufeffx = 1\r\ny = f(2)\r\n", "(2)", "(2", 2),
        ("a.py", "type Pair = int\n\nx = (1, 2)\n", "(1, 2)", "(1, 2))", 3),
        ("a.js", "let a = 1;\nf(a, 2);\n", "2)", "2", 2),
        ("a.ts", "let a: A & B;\nlet b: number = 1;\n", "= 1", "= = 1", 2),
        ("a.tsx", "let a = 1;\nlet b = <p>A & B</p>;\n", "</p>", "</p", 2),
        ("a.go", "package a\nfunc f() { g(1) }\n", "(1)", "(1", 2),
        ("a.rs", "fn f() {\n    let a = 1;\n    g(a);\n}\n", "1;", "1", 2),
        ("A.java", "class A {\n  int a = 1;\n}\n", "1;", "1", 2),
        ("A.cs", "class A {\n  int a = 1;\n}\n", "= 1", "= (1", 2),
        ("a.rb", "a = 1\nb = f(2)\n", "(2)", "(2))", 2),
        ("a.php", "<?php\n$a = f(1);\n", "(1)", "(1", 2),
        ("a.c", "API int f(void) {\n  return g('}');\n}\n", "');", "';", 3),
        ("a.cpp", "int f() {\n  int a = g(1);\n  return a;\n}\n", "(1);", "(1)", 2),
        ("a.sh", "if true; then\n  echo\nfi\n", "fi", "done", 3),
        ("package.json", '{\n"a": 1\n}', "1\n}", "1,}", 2),
        ("tsconfig.json", '{ // Mine\n"a": 1, "b": 2,\n}', '1, "b"', '1 "b"', 2),
        ("a.yml", "a: ${{ b }}\nc: d\n", "c: d", "c: d: e", 2),
        ("a.toml", "a = 1\nb = 2\n", "b =", "a =", 2),
    ],
)
async def test_an_edit_that_breaks_the_syntax_is_made_and_names_the_line(use, name, text, old, new, line):
    assert "syntax" not in await use("write", path=name, content=text)

    assert f"syntax error at line {line} " in await use("edit", path=name, old_text=old, new_text=new)


async def test_a_write_an_append_and_a_patch_are_checked_too(use):
    patch = "*** Begin Patch\n*** Add File: ok.py\n+x = 1\n*** Add File: b.json\n+[1 2]\n*** End Patch"

    assert "[a.py now has a syntax error at line 1 (" in await use("write", path="a.py", content="def f(:")
    assert (await use("apply_patch", patch=patch)).endswith("line 1 (Expecting ',' delimiter): [1 2]]")
    assert "at line 2" in await use("write", path="ok.py", content="else", append=True)


async def test_a_file_that_was_broken_before_is_not_reported(use, tmp_path):
    (tmp_path / "a.py").write_text("print 'old'\nx = 1\n")
    move = "*** Begin Patch\n*** Update File: a.py\n*** Move to: b.py\n-x = 2\n+x = 3\n*** End Patch"

    assert await use("edit", path="a.py", old_text="1", new_text="2") == "Edited a.py at line 2."
    assert "syntax" not in await use("apply_patch", patch=move)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tsconfig.json", '{"a": [1,],}'),
        ("settings.json", '/* Mine */ {"url": "http://a//b", // Why\n}'),
        ("events.json", '{"a": 1}\n{"a": 2}\n'),
        ("empty.json", ""),
        ("config.json", '{"port": ${PORT}}'),
        ("chart.yaml", "{{- if .Values.on }}\nname: {{ .Release.Name }}-web\n{{- end }}\n"),
        ("database.yml", "<% if a %>\npool: <%= ENV.fetch('A') { 5 } %>\n<% end %>\n"),
        ("stack.yaml", "a: !Ref b\n---\n- !!python/name:c\n"),
        ("pyproject.toml", "{% if a %}\nname = 1\n{% endif %}\n"),
        ("models.py", "class {{ cookiecutter.name }}:\n    pass\n"),
        ("new.py", 'def f[T](a: T) -> str:\n    return f"{a["b"]}"\n'),
        ("view.js", "export const A = ({ b }: Props) => <p style={{ b }} />;\n"),
        ("macros.h", "BEGIN_DECLS\nAPI int WINAPI f(void) NOTHROW;\n#define OPEN {\nEND_DECLS\n"),
        ("a.sh", "#!/bin/zsh\nfor a (1 2) echo $a\n"),
        ("a.ts", 'export { a } from "a" with { type: "json" };\nconst rows = sql<Row[]>`x`;\n'),
        ("a.rs", 'unsafe extern "C" {\n    pub safe fn f();\n}\n'),
        ("notes.txt", "def f(:"),
    ],
)
async def test_dialects_and_templates_are_not_reported(use, name, text):
    assert "syntax" not in await use("write", path=name, content=text)


async def test_a_parser_that_fails_skips_only_its_own_check(use, tmp_path, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(syntax, "MAX_SECONDS", 0)
        assert await use("write", path="a.py", content="x = 1\n" * 50_000 + "(") == "Created a.py (300,001 bytes)."

    assert "syntax error" in await use("write", path="b.py", content="(")
