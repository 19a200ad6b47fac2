//! A client that keeps calling the API through HAProxy.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::lab::Lab;

/// Returns how many calls failed during `act`.
pub fn count_failed(lab: &Lab, what: &str, act: impl FnOnce()) -> usize {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let done = AtomicBool::new(false);
    let call = || {
        std::thread::sleep(std::time::Duration::from_millis(400));
        lab.kubectl(&[
            "--request-timeout=10s",
            "get",
            "--raw",
            "/api/v1/namespaces/default",
        ])
        .result()
    };
    let calls: Vec<_> = std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            std::iter::repeat_with(call)
                .take_while(|_| !done.load(Ordering::Relaxed))
                .collect()
        });
        let stop = Stop(&done);
        act();
        drop(stop);
        caller.join().unwrap()
    });
    let failed = Vec::from_iter(calls.iter().filter_map(|call| call.as_ref().err()));
    println!(
        "{what}: {} of {} calls through HAProxy failed {failed:?}",
        failed.len(),
        calls.len()
    );
    failed.len()
}
