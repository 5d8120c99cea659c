import threading

from thunderlab.jupyter.comm.worker import Worker

PATIENCE = 30


def test_job_waits_for_the_outermost_cell():
    worker, done = Worker(interrupt=lambda: None), threading.Event()
    worker.cell_ended()
    worker.cell_started()
    worker.cell_started()
    worker.submit("run", done.set)
    worker.cell_ended()
    assert not done.wait(0.1)
    worker.cell_ended()
    assert done.wait(PATIENCE)


def test_cell_interrupts_the_job_and_waits_for_its_end():
    started, interrupted, log = threading.Event(), threading.Event(), []

    def job():
        started.set()
        log.append(interrupted.wait(PATIENCE))

    worker = Worker(interrupt=interrupted.set)
    worker.cell_ended()
    worker.submit("run", job)
    assert started.wait(PATIENCE)
    worker.cell_started()
    assert log == [True]


def test_withdrawn_job_never_runs():
    worker, done, log = Worker(interrupt=lambda: None), threading.Event(), []
    worker.submit("cancelled", lambda: log.append("ran"))
    worker.submit("kept", done.set)
    worker.withdraw("cancelled")
    worker.cell_ended()
    assert done.wait(PATIENCE)
    assert log == []
