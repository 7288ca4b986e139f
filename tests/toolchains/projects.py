"""A small project for each toolchain. Each downloads its dependencies, and tests what sandboxes tend to break."""

import json
from typing import NamedTuple

from tests.toolchains.indexes import newest


class Project(NamedTuple):
    programs: str
    files: dict[str, str]
    commands: list[str]
    """Each is a call of `bash`. One that ends in & is run in the background."""
    success: str
    """In the last one's output."""


PYTHON = {
    "pyproject.toml": """
[build-system]
requires = ["setuptools>=74"]
build-backend = "setuptools.build_meta"
[project]
name = "shop"
version = "1"
dependencies = ["pytest", "pexpect"]
[tool.setuptools]
py-modules = []
ext-modules = [{name = "fast", sources = ["fast.c"]}]
""",
    "fast.c": """#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast"};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
""",
    "test_shop.py": """
import http.server, multiprocessing, shutil, sqlite3, subprocess, threading, urllib.request
import fast, pexpect

def test_terminal():
    assert b"/dev/" in pexpect.run("tty")

def test_workers():
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        assert pool.map(abs, [-1]) == [1]

def test_own_server():
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request).start()
        assert b"Python.h" in urllib.request.urlopen(f"http://localhost:{server.server_port}/fast.c").read()

def test_temporary_files(tmp_path):
    shutil.copy2("fast.c", tmp_path)
    sqlite3.connect(tmp_path / "db").executescript("pragma journal_mode=wal; create table t(a)")
    subprocess.run("git init -q && git add . && git commit -qm First", shell=True, cwd=tmp_path, check=True)
""",
}

NODE = {
    "package.json": json.dumps(
        {
            "type": "module",
            "scripts": {"test": "tsx --test sum.test.ts", "build": "esbuild sum.ts --bundle --outdir=dist"},
            "dependencies": {"ms": "^2", "tsx": "^4", "esbuild": "*"},
            "pnpm": {"onlyBuiltDependencies": ["esbuild"]},
        }
    ),
    "sum.ts": "import ms from 'ms'\nexport const sum = (a: string, b: string): number => ms(a) + ms(b)\n",
    "sum.test.ts": """import test from 'node:test'
import assert from 'node:assert'
import { sum } from './sum.ts'
test('adds', () => assert.equal(sum('1s', '2s'), 3000))
""",
}

BROWSER = {
    "package.json": json.dumps({"type": "module", "dependencies": {"playwright-core": "^1"}}),
    "server.js": """import { createServer } from 'node:http'
import { writeFileSync } from 'node:fs'
const server = createServer((_, reply) => reply.end('<!doctype html><button onclick="innerText = 6 * 7">Ask</button>'))
server.listen(0, '127.0.0.1', () => writeFileSync('port', `${server.address().port}`))
""",
    "click.js": """import { chromium } from 'playwright-core'
// The browser is to look up no host of its maker's.
const args = ['--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1']
const browser = await chromium.launch({ executablePath: process.argv[2], args, chromiumSandbox: true })
const page = await browser.newPage()
await page.goto(`http://127.0.0.1:${process.argv[3]}`)
await page.click('button')
await page.screenshot({ path: 'page.png' })
console.log('The button says', await page.innerText('button'))
await browser.close()
""",
}

PLUGINS = "".join(
    f"<plugin><artifactId>{name}</artifactId><version>{newest(name)}</version></plugin>"
    for name in ("maven-resources-plugin", "maven-compiler-plugin", "maven-surefire-plugin")
)
MAVEN = {
    "pom.xml": f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>shop</groupId><artifactId>shop</artifactId><version>1</version>
<properties><maven.compiler.release>11</maven.compiler.release></properties>
<dependencies><dependency><groupId>junit</groupId><artifactId>junit</artifactId><version>4.x</version></dependency>
</dependencies><build><plugins>{PLUGINS}</plugins></build></project>
""",
    "src/main/java/Shop.java": "class Shop { static int total() { return 42; } }",
    "src/test/java/ShopTest.java": """public class ShopTest {
  @org.junit.Test public void totals() throws Exception {
    java.nio.file.Files.delete(java.nio.file.Files.createTempFile("shop", null));
    org.junit.Assert.assertEquals(42, Shop.total());
  }
}""",
}

CMAKE = {
    "CMakeLists.txt": """cmake_minimum_required(VERSION 3.16)
project(shop C)
find_package(Threads REQUIRED)
add_library(total SHARED total.c)
add_executable(check check.c)
target_link_libraries(check total Threads::Threads)
install(TARGETS check total)
enable_testing()
add_test(NAME totals COMMAND check)
""",
    "total.c": "int total(void) { return 42; }\n",
    "check.c": "int total(void);\nint main(void) { return total() != 42; }\n",
}

CARGO = {
    "lib.rs": '#[test]\nfn prints() { assert_eq!(itoa::Buffer::new().format(42), env!("ANSWER")); }\n',
    "build.rs": 'fn main() { println!("cargo:rustc-env=ANSWER=42"); }\n',
}

PROJECTS = {
    "pip": Project(
        "python3 cc", PYTHON, ["python3 -m venv .venv && .venv/bin/pip install .", ".venv/bin/pytest"], "4 passed"
    ),
    "uv": Project("uv cc", PYTHON, ["uv sync", "uv run pytest"], "4 passed"),
    "npm": Project("npm", NODE, ["npm install", "npm ci && npm run build && npx tsx sum.ts", "npm test"], "pass 1"),
    "pnpm": Project("pnpm", NODE, ["pnpm install", "pnpm build && pnpm test"], "pass 1"),
    "corepack": Project("corepack", NODE, ["corepack use pnpm@10", "corepack pnpm test"], "pass 1"),
    "yarn": Project("yarn", NODE, ["yarn install", "yarn build && yarn test"], "pass 1"),
    "cargo": Project(
        "cargo",
        CARGO,
        [
            "cargo new --lib shop && test -d shop/.git && mv lib.rs shop/src && mv build.rs shop",
            "cd shop && echo 'itoa = \"1\"' >> Cargo.toml && cargo build && cargo test",
        ],
        "1 passed",
    ),
    "maven": Project("mvn", MAVEN, ["mvn --batch-mode --no-transfer-progress test"], "Tests run: 1, Failures: 0"),
    "cmake": Project(
        "cmake cc make",
        CMAKE,
        ["cmake -B build && cmake --build build -j2", "cmake --install build --prefix out && ctest --test-dir build"],
        "100% tests passed",
    ),
    "browser": Project(
        "npm chromium",
        BROWSER,
        [
            "npm install",
            "node server.js &",
            "until [ -s port ]; do sleep 0.1; done; node click.js $(command -v chromium) $(cat port)",
        ],
        "The button says 42",
    ),
}
