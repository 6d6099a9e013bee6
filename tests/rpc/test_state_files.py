from concurrent.futures import ThreadPoolExecutor

from gpufleet_rpc import state_files


def test_writers_of_one_file_take_turns(tmp_path):
    path, contents = tmp_path / "shared", [bytes([number]) * 1000 * number for number in range(1, 40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda content: state_files.write_durably(path, content), contents))
    assert (path.read_bytes() in contents, list(tmp_path.iterdir())) == (True, [path])
