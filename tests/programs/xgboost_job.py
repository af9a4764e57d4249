"""XGBoost workers, one for each task id in the arguments. Each prints a line of JSON.

    train TASK...           train, with the tracker at MASTER_ADDR and MASTER_PORT
    stock SORT_BY TASK...   train, with XGBoost's own tracker
    fail TASK...            rank 0 reports an error, and the rest wait until stdin closes
    launched                train as one worker, set up by the Python package

The last line is the workers' exit statuses.
"""

import hashlib
import json
import multiprocessing
import os
import sys

import numpy as np
import xgboost
from xgboost import collective
from xgboost.tracker import RabitTracker

TIMEOUT_SECONDS = 100


def report(**fields):
    os.write(1, f"{json.dumps(fields)}\n".encode())


def train(task):
    rank, size = collective.get_rank(), collective.get_world_size()
    features = np.random.default_rng(0).normal(size=(3000, 8))
    labels = features[:, 0] + features[:, 1] * features[:, 2] > 0
    shard = xgboost.DMatrix(features[rank::size], labels[rank::size], nthread=1)
    settings = {"objective": "binary:logistic", "max_depth": 3, "nthread": 1}
    model = xgboost.train(settings, shard, 10, evals=[(shard, "train")], verbose_eval=9)
    if rank == 0:
        # Invalid as JSON, once XGBoost has encoded it.
        collective.communicator_print('C:\\users é "q"')
    digest = hashlib.sha256(model.save_raw("json")).hexdigest()
    report(task=task, rank=rank, size=size, model=digest)


def fail(task):
    # Once this returns, everyone is past the start.
    collective.allreduce(np.ones(1), collective.Op.SUM)
    if collective.get_rank() == 0:
        collective.signal_error()
    else:
        os.read(0, 1)
    report(task=task)


def work(body, arguments):
    with collective.CommunicatorContext(**arguments, dmlc_timeout=TIMEOUT_SECONDS):
        body(arguments["dmlc_task_id"])


def start_workers(body, tasks, host, port):
    # Forked, because importing XGBoost takes longer than the job.
    fork = multiprocessing.get_context("fork")
    tracker = {"dmlc_tracker_uri": host, "dmlc_tracker_port": int(port)}
    workers = [
        fork.Process(target=work, args=(body, tracker | {"dmlc_task_id": it})) for it in tasks
    ]
    for worker in workers:
        worker.start()
    return workers


def host_stock_tracker(size, sort_by, pipe):
    tracker = RabitTracker(n_workers=size, host_ip="127.0.0.1", sortby=sort_by)
    tracker.start()
    pipe.send(tracker.worker_args()["dmlc_tracker_port"])
    tracker.wait_for()


def main(mode, *tasks):
    if mode == "launched":
        from muster_rendezvous.xgboost import communicator_args

        return work(train, communicator_args())
    if mode == "stock":
        # In a process of its own, so that the workers are not forked from its threads.
        sort_by, *tasks = tasks
        ours, theirs = multiprocessing.Pipe()
        arguments = (len(tasks), sort_by, theirs)
        multiprocessing.get_context("fork").Process(
            target=host_stock_tracker, args=arguments
        ).start()
        theirs.close()
        address = "127.0.0.1", ours.recv()
    else:
        address = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    workers = start_workers(fail if mode == "fail" else train, tasks, *address)
    for worker in workers:
        worker.join()
    report(statuses=[worker.exitcode for worker in workers])


if __name__ == "__main__":
    main(*sys.argv[1:])
