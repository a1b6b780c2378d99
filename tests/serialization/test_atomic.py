import pytest

from aedfast._serialization.atomic import atomic_write


def test_failure_keeps_old_file_and_removes_temporary_file(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")

    def write_and_interrupt():
        with atomic_write(path) as file:
            file.write(b"new")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_write_replaces_symlink_target_and_keeps_mode(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    mode = target.stat().st_mode
    link.symlink_to(target)
    with atomic_write(link) as file:
        file.write(b"new")
        file.flush()
        assert target.read_bytes() == b""
    assert (link.is_symlink(), target.read_bytes(), target.stat().st_mode) == (True, b"new", mode)


def test_error_includes_requested_path(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"m\.aed'$"), atomic_write(tmp_path / "no/m.aed"):
        pass
