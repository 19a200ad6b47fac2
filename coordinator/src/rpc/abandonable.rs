//! Runs long work on a thread of its own, and tells it when its caller has gone.

use tokio::sync::oneshot;
use tonic::Status;

/// `work` gets a function that returns true once this future has been dropped.
pub async fn run<T: Send + 'static>(
    work: impl FnOnce(&dyn Fn() -> bool) -> T + Send + 'static,
) -> Result<T, Status> {
    let (sender, result) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        let done = work(&|| sender.is_closed());
        // The caller may have gone.
        let _ = sender.send(done);
    });
    result
        .await
        .map_err(|_| Status::internal("the work ended early"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_learns_that_its_caller_has_gone() {
        let (began, has_begun) = oneshot::channel();
        let (ended, has_ended) = oneshot::channel();
        let call = tokio::spawn(run(move |is_abandoned| {
            began.send(is_abandoned()).unwrap();
            while !is_abandoned() {
                std::thread::yield_now();
            }
            ended.send(()).unwrap();
        }));
        assert!(!has_begun.await.unwrap());
        call.abort();
        has_ended.await.unwrap();
    }
}
