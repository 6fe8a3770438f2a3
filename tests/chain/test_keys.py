import json

import pytest
from eth_account import Account

from pbftnet import ConfigError
from pbftnet_chain import ChainKey, PasswordNeeded, format_amount, parse_address, parse_amount

SECRET = "4c0883a69102937d6231471b5dbb6204fe5129617082792ae468d01a3f362318"
ADDRESS = "0x2c7536E3605D9C16a7a3D7b1898e529396a65c23"


def test_a_key_file_is_private_and_never_overwritten(tmp_path):
    path, key = tmp_path / "keys" / "a.json", ChainKey.generate()
    key.save(path)
    with pytest.raises(ConfigError, match="never overwritten"):
        ChainKey.generate().save(path)
    assert ChainKey.load(path).address == key.address
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_format_1_file_opens_also_as_an_editor_saves_it(tmp_path):
    text = f'{{\r\n"format": 1,\r\n"address": "{ADDRESS}",\r\n"private_key": "{SECRET}"}}\r\n'
    (tmp_path / "key").write_bytes(text.encode("utf-8-sig"))
    assert repr(ChainKey.load(tmp_path / "key")) == f"ChainKey({ADDRESS})"


def test_standard_keystores_open_both_ways(tmp_path, monkeypatch):
    theirs = tmp_path / "theirs"
    theirs.write_text(json.dumps(Account.encrypt(SECRET, "pässword", iterations=16)))
    with pytest.raises(PasswordNeeded):
        ChainKey.load(theirs)
    with pytest.raises(ConfigError, match="password does not open"):
        ChainKey.load(theirs, "wrong")
    monkeypatch.setenv("PBFTNET_KEYSTORE_PASSWORD", "pässword")

    ChainKey.load(theirs).save(tmp_path / "ours", "new")
    ours = (tmp_path / "ours").read_text()
    assert SECRET not in ours
    assert Account.decrypt(ours, "new").hex() == SECRET


@pytest.mark.parametrize(
    "content",
    [
        SECRET,
        "",
        "[" * 10_000,
        "7",
        '{"version": 3}',
        f'{{"format": 1, "private_key": "{SECRET[2:]}"}}',
        f'{{"format": 1, "private_key": "{"f" * 64}"}}',
        f'{{"format": 2, "private_key": "{SECRET}"}}',
    ],
    ids=range(8),
)
def test_a_bad_key_file_is_refused_without_quoting_it(tmp_path, content):
    (tmp_path / "key").write_text(content)
    with pytest.raises(ConfigError) as raised:
        ChainKey.load(tmp_path / "key", "password")
    assert SECRET[2:20] not in str(raised.value)


def test_a_secret_given_by_mistake_is_not_echoed():
    for parse in (ChainKey.load, parse_address):
        with pytest.raises(ConfigError) as raised:
            parse("0x" + SECRET)
        assert SECRET[:8] not in str(raised.value)


def test_a_mistyped_address_fails_its_checksum():
    assert parse_address(ADDRESS.lower()) == ADDRESS
    with pytest.raises(ConfigError, match="checksum"):
        parse_address(ADDRESS.replace("2c75", "2c57"))


def test_amounts_are_exact():
    assert parse_amount("1.000000000000000001 ETH") == 10**18 + 1
    for wei in (0, 1000, 10**9 + 1, 10**20, 2**200 // 10**20):
        assert parse_amount(format_amount(wei)) == wei
    for wrong in (0.5, 1e18, True, -1, "0.5", "1,5 ether", "1 dollar"):
        with pytest.raises(ValueError, match="wei"):
            parse_amount(wrong)


def test_keys_sign_as_eth_keys_does_but_never_through_its_python_arithmetic(monkeypatch):
    secret, digests = bytes(range(32)), [bytes([n]) * 32 for n in range(16)]
    fields = {"nonce": 0, "gas": 21_000, "gasPrice": 1, "value": 1, "chainId": 1}
    usual = Account.from_key(secret)
    signatures = [bytes(usual.unsafe_sign_hash(digest).signature) for digest in digests]
    transaction = bytes(usual.sign_transaction(fields).raw_transaction)
    assert {signature[64] for signature in signatures} == {27, 28}
    for name in ("ecdsa_raw_sign", "private_key_to_public_key"):
        monkeypatch.delattr(f"eth_keys.backends.native.main.{name}")
    key = ChainKey(secret)
    assert key.address == usual.address
    assert [key.sign(digest) for digest in digests] == signatures
    assert key.sign_transaction(fields) == transaction
