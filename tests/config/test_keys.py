import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, x25519

from pbftnet import ConfigError, Key
from pbftnet.keys import verify


def pem(private, encryption=None):
    return private.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        encryption or serialization.NoEncryption(),
    )


def test_a_saved_key_is_private_and_signs_as_openssl_does(tmp_path):
    key, path = Key.generate(), tmp_path / "clés à moi" / "a.key"
    key.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    assert list(path.parent.iterdir()) == [path]
    theirs = serialization.load_pem_private_key(path.read_bytes(), None)
    assert theirs.public_key().public_bytes_raw() == key.public_key
    assert theirs.sign(b"data") == Key.load(path).sign(b"data")
    assert theirs.private_bytes_raw().hex() not in repr(key)


def test_a_key_is_never_overwritten(tmp_path):
    first, path = Key.generate(), tmp_path / "a.key"
    first.save(path)
    with pytest.raises(ConfigError, match="never overwritten"):
        Key.generate().save(path)
    assert Key.load(path).public_key == first.public_key
    assert list(tmp_path.iterdir()) == [path]


def test_a_key_that_went_through_windows_still_loads(tmp_path):
    private, path = ed25519.Ed25519PrivateKey.generate(), tmp_path / "a.key"
    path.write_bytes(b"\xef\xbb\xbf" + pem(private).replace(b"\n", b"\r\n"))
    assert Key.load(path).public_key == private.public_key().public_bytes_raw()


def test_a_wrong_or_missing_file_is_named(tmp_path):
    path = tmp_path / "a.key"
    with pytest.raises(ConfigError, match=r"a\.key: No such file"):
        Key.load(path)
    locked = pem(ed25519.Ed25519PrivateKey.generate(), serialization.BestAvailableEncryption(b"x"))
    for content in (b"", b"\xff" * 100, pem(x25519.X25519PrivateKey.generate()), locked):
        path.write_bytes(content)
        with pytest.raises(ConfigError, match=r"a\.key is not an unencrypted Ed25519"):
            Key.load(path)


def test_verify_accepts_only_the_right_key_data_and_signature():
    key = Key.generate()
    signature = key.sign(b"data")
    assert verify(key.public_key, b"data", signature)
    assert not verify(key.public_key, b"date", signature)
    assert not verify(Key.generate().public_key, b"data", signature)
    assert not verify(key.public_key + b"x", b"data", signature)
    assert not verify(key.public_key, b"ata", signature + b"d")
