import _thread
import io
import signal
import sys
import threading

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import jclogit
from jclogit.solvers.inverse import serial_blas
from jclogit.streams import in_streams, map_in_streams, progress_bar
from tests.oracles import study


def test_results_come_back_in_order():
    assert map_in_streams(lambda k: k * k, range(11)) == [k * k for k in range(11)]


def test_ctrl_c_stops_every_stream_at_its_next_item():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job lacks
    done, pause = [], threading.Event()

    def consume(items):
        for item in items:
            done.append(item)
            if item == 5:
                _thread.interrupt_main()
            pause.wait(0.005)

    with pytest.raises(KeyboardInterrupt):
        in_streams(consume, range(2_000), streams=2)
    assert len(done) < 500


def test_an_error_in_any_stream_is_raised():
    with pytest.raises(ZeroDivisionError):
        in_streams(lambda items: [1 / (item - 3) for item in items], range(8), streams=2)


def test_progress_shows_on_request_and_by_default_only_at_a_terminal(capsys, monkeypatch):
    jclogit.fit(*study())
    assert capsys.readouterr() == ("", "")
    jclogit.fit(*study(), progress=True)
    shown = capsys.readouterr()
    assert shown.out == "" and "%|" in shown.err
    monkeypatch.setattr(
        sys, "stderr", type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    )
    assert progress_bar(None, "Fitting").delay == 1
    assert progress_bar(False, "Fitting") is None


def test_overlapping_threads_restore_the_blas_thread_count():
    entered = threading.Event()
    released = threading.Event()

    def outlast_the_first_thread():
        with serial_blas(40):
            entered.set()
            released.wait(30)

    with threadpool_limits(2, user_api="blas"):
        expected = threadpool_info()
        thread = threading.Thread(target=outlast_the_first_thread)
        with serial_blas(40):
            thread.start()
            assert entered.wait(30)
            assert threadpool_info() != expected
        released.set()
        thread.join()
        assert threadpool_info() == expected
