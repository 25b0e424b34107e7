from pathlib import Path

from toolkit.support.redaction import LogMask


def test_a_secret_is_masked_though_it_arrives_in_halves_or_lies_across_blocks():
    log, mask = Path("log"), LogMask({"MY_TOKEN": "0123456789ab"})
    log.write_text("a 012345")
    mask.apply([log])
    padding = "." * (2**20 - 8)
    with log.open("a") as stream:
        stream.write(f"6789ab b{padding}0123456789ab c")
    mask.apply([log, Path("absent")])
    assert log.read_text() == f"a <redacted>   b{padding}<redacted>   c"
