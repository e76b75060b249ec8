//! Runs work on several threads at once.

use std::panic::resume_unwind;
use std::thread;

/// Each item gets a thread. The results are in the items' order, and a panic goes on in the caller.
pub fn in_parallel<T: Send, R: Send>(
    items: impl IntoIterator<Item = T>,
    work: impl Fn(T) -> R + Sync,
) -> Vec<R> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        let joined = threads.into_iter().map(|one| one.join());
        let results = joined.map(|result| result.unwrap_or_else(|panic| resume_unwind(panic)));
        results.collect()
    })
}
