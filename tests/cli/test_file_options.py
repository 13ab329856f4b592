"""Compressed files, and files in other encodings."""

import gzip
import json

import pytest

from ..support.shop import stripe_event

TEXT = "".join(json.dumps(stripe_event(f"é{n}"), ensure_ascii=False) + "\r\n" for n in range(3))
PACKED = gzip.compress(TEXT.encode())


def replay(shop, path, content, *options):
    path.write_bytes(content)
    shop.ledger()
    return shop.cli("replay", "--source", "stripe", "--file", str(path), *options)


@pytest.mark.parametrize(
    ("name", "content", "encoding"),
    [
        ("a.json.gz", PACKED, "utf-8"),
        ("a.json", TEXT.encode("utf-16"), "utf-16"),
        ("a.json", f"\ufeff{TEXT}".encode("utf-16-be"), "utf-16-be"),
        ("a.GZ", gzip.compress(TEXT.encode("cp1252")), "cp1252"),
    ],
    ids=["gzip", "PowerShell", "big-endian", "both"],
)
def test_it_reads_like_a_plain_file(lite, tmp_path, name, content, encoding):
    assert replay(lite, tmp_path / name, content, "--encoding", encoding).exit_code == 0
    assert lite.effects() == [r"\xe90", r"\xe91", r"\xe92"]


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("a.json", TEXT.encode("utf-16"), "--encoding"),
        ("a.json", TEXT.replace("é", "e").encode("utf-16-le"), "--encoding"),
        ("a.json", TEXT.encode("cp1252"), "--encoding"),
        ("a.json", PACKED, "must end in .gz"),
        ("a.gz", TEXT.encode(), "cannot be decompressed"),
        ("a.gz", PACKED[:-20], "cannot be decompressed"),
    ],
    ids=["UTF-16", "no BOM", "cp1252", "misnamed", "not gzip", "cut short"],
)
def test_an_unreadable_file_gets_one_message(lite, tmp_path, name, content, advice):
    result = replay(lite, tmp_path / name, content)
    (message,) = result.stderr.splitlines()
    assert advice in message
    assert (result.exit_code, lite.effects()) == (1, [])


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_a_usage_error(lite, tmp_path, encoding):
    result = replay(lite, tmp_path / "a.json", b"", "--encoding", encoding)
    assert (result.exit_code, "--encoding" in result.stderr) == (2, True)
