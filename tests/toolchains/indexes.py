"""Debian's Rust and Java libraries, served as a registry and a repository, so that no mirror of those is needed."""

import hashlib
import io
import json
import tarfile
from pathlib import Path

CRATES, JARS = Path("/usr/share/cargo/registry"), Path("/usr/share/maven-repo")
DEBIAN_PACKAGES = (
    "librust-itoa-dev libmaven-compiler-plugin-java libmaven-resources-plugin-java libsurefire-java junit4"
)


class Pages(dict):
    """For `web_server`. Below /maven/ it has the files of Debian's repository."""

    def get(self, path, missing):
        if path.startswith("/maven/") and (file := JARS / path.removeprefix("/maven/")).is_file():
            return 200, {}, file.read_bytes()
        return super().get(path, missing)


def crate_pages(url):
    """A sparse registry at /crates/."""
    for folder in CRATES.glob("itoa-*"):
        version, packed = folder.name.removeprefix("itoa-"), io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as archive:
            archive.add(folder, folder.name)
        checksum = hashlib.sha256(packed.getvalue()).hexdigest()
        entry = {"name": "itoa", "vers": version, "deps": [], "features": {}, "cksum": checksum, "yanked": False}
        yield "/crates/config.json", (200, {}, json.dumps({"dl": f"{url}/crates/files"}).encode())
        yield "/crates/it/oa/itoa", (200, {}, json.dumps(entry).encode())
        yield f"/crates/files/itoa/{version}/download", (200, {}, packed.getvalue())


def settings(url):
    """The files in a home that lead Cargo and Maven there."""
    mirror = f"<mirror><id>own</id><mirrorOf>*</mirrorOf><url>{url}/maven/</url></mirror>"
    login = "<server><id>own</id><username>me</username><password>hush</password></server>"
    return {
        ".cargo/config.toml": f'source.crates-io.replace-with = "own"\nsource.own.registry = "sparse+{url}/crates/"\n',
        ".m2/settings.xml": f"<settings><servers>{login}</servers><mirrors>{mirror}</mirrors></settings>",
    }


def newest(artifact):
    """The version that Debian has of a Maven plugin. Its other folders are aliases of older ones."""
    versions = [folder.name for folder in (JARS / "org/apache/maven/plugins" / artifact).glob("[0-9]*")]
    return max(versions, key=lambda version: [int(part) for part in version.split(".")], default="")
