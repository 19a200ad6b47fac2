//! What is still to be sent on one node's stream. Only the latest of each kind counts, so a node
//! that does not read costs no more than one that does, and no message is kept once it is sent.

use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use muster_core::render::file_set::{FileSet, Referenced};
use muster_proto::Digest;
use muster_proto::v1::coordinator_message::Kind;
use muster_proto::v1::step::Action;
use muster_proto::v1::{Assignment, CoordinatorMessage};
use tonic::Status;

use super::delivery::Sent;

#[derive(Clone, Default)]
pub struct Outbox(Arc<Mutex<Content>>);

#[derive(Default)]
struct Content {
    messages: Vec<Kind>,
    /// The shared files of the latest assignment.
    files: Option<FileSet>,
    /// What its other steps fetch from the coordinator.
    fetched: Vec<Digest>,
    /// `None` for an agent that takes only whole assignments.
    sent: Option<Sent>,
    is_closed: bool,
    final_error: Option<Status>,
    reader: Option<Waker>,
}

impl Content {
    fn put(&mut self, message: Kind) {
        let kind = std::mem::discriminant(&message);
        self.messages
            .retain(|older| std::mem::discriminant(older) != kind);
        self.messages.reserve_exact(1);
        self.messages.push(message);
    }

    /// A change is made only now, since an assignment that was overtaken is never sent.
    fn take_next(&mut self) -> Kind {
        match (self.messages.remove(0), &mut self.sent) {
            (Kind::Assignment(assignment), Some(sent)) => {
                Kind::AssignmentChange(sent.change_to(assignment, self.files.as_ref()))
            }
            (message, _) => message,
        }
    }
}

fn fetched_by(assignment: &Assignment) -> Vec<Digest> {
    let of_plan = assignment.plan.iter().flat_map(|plan| &plan.steps);
    let of_tasks = assignment.tasks.iter().flat_map(|task| &task.steps);
    let digests = of_plan
        .chain(of_tasks)
        .filter_map(|step| match &step.action {
            Some(Action::Fetch(fetch)) if fetch.url.is_empty() => fetch.sha256.parse().ok(),
            _ => None,
        });
    let mut digests = Vec::from_iter(digests);
    digests.sort();
    digests
}

impl Outbox {
    /// For an agent that takes each assignment as a change to the last.
    pub fn of_changes() -> Self {
        Self(Arc::new(Mutex::new(Content {
            sent: Some(Sent::default()),
            ..Content::default()
        })))
    }

    pub fn put(&self, message: Kind) {
        self.change(|content| content.put(message));
    }

    /// `files` take the place of the plan's marker.
    pub fn put_assignment(&self, assignment: Assignment, files: Option<FileSet>) {
        let fetched = fetched_by(&assignment);
        self.change(|content| {
            content.put(Kind::Assignment(assignment));
            content.files = files;
            content.fetched = fetched;
        });
    }

    /// `None` unless the node's latest assignment names this content.
    pub fn referenced(&self, digest: Digest) -> Option<Referenced> {
        let content = self.content();
        if content.fetched.binary_search(&digest).is_ok() {
            return Some(Referenced::Pushed);
        }
        content.files.as_ref()?.referenced(digest)
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Ends the stream, and discards what has not been sent yet. Only the first call has an effect.
    pub fn close(&self, final_error: Option<Status>) {
        self.change(|content| {
            content.messages = Vec::new();
            content.files = None;
            content.fetched = Vec::new();
            content.is_closed = true;
            content.final_error = final_error;
        });
    }

    fn change(&self, change: impl FnOnce(&mut Content)) {
        let mut content = self.content();
        if !content.is_closed {
            change(&mut content);
        }
        let reader = content.reader.take();
        drop(content);
        if let Some(reader) = reader {
            reader.wake();
        }
    }

    fn content(&self) -> MutexGuard<'_, Content> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl tokio_stream::Stream for Outbox {
    type Item = Result<CoordinatorMessage, Status>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut content = self.content();
        if content.is_closed {
            Poll::Ready(content.final_error.take().map(Err))
        } else if content.messages.is_empty() {
            content.reader = Some(context.waker().clone());
            Poll::Pending
        } else {
            Poll::Ready(Some(Ok(CoordinatorMessage {
                kind: Some(content.take_next()),
            })))
        }
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::NodeCertificate;
    use tokio_stream::StreamExt;

    use super::*;

    fn assignment(mark: &str) -> Kind {
        Kind::Assignment(Assignment {
            coordinators: vec![mark.into()],
            ..Assignment::default()
        })
    }

    #[tokio::test]
    async fn a_slow_reader_gets_the_latest_of_each_kind_and_a_dismissed_one_only_the_reason() {
        let (mut outbox, renewal) = (Outbox::default(), Kind::Renewal(NodeCertificate::default()));
        for message in [assignment("old"), renewal.clone(), assignment("new")] {
            outbox.put(message);
        }
        for expected in [renewal, assignment("new")] {
            assert_eq!(outbox.next().await.unwrap().unwrap().kind, Some(expected));
        }
        outbox.put(assignment("before"));
        outbox.close(Some(Status::aborted("removed")));
        outbox.put(assignment("after"));
        outbox.close(None);
        assert_eq!(
            outbox.next().await.unwrap().unwrap_err().message(),
            "removed"
        );
        assert!(outbox.next().await.is_none());
    }
}
