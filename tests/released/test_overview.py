"""A storage of an earlier release has its tasks in the overview once it is opened."""

from collections import Counter

from released.samples import stored

from checkrein import Storage


@stored("*.db", "*.sql")
def test_old_tasks_are_counted_and_one_that_goes_on_is_not_counted_twice(sample):
    def check(storage):
        tasks = [task for each in storage.threads() for task in storage.tasks(each.thread_id)]
        [figures] = storage.overview(by=["release"])
        assert figures.stops == Counter(task.stop for task in tasks if task.stop)
        assert figures.tasks == sum(figures.stops.values()) and figures.asks
        return figures

    with Storage(sample.location, create=False) as storage:
        before = check(storage)
        with sample.desk("paused") as desk:
            desk.resume(approve=sample.pending("paused"))
        assert check(storage).stops["answered"] == before.stops["answered"] + 1
