//! The report as it stands. Each part of the agent writes its own fields, and the link sends it.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use muster_proto::v1::agent_message::Kind as Message;
use muster_proto::v1::{Facts, Report, ReportChange};
use tokio::sync::watch;

/// How long routine news waits, so that a run through many files makes few reports.
const ROUTINE_DELAY: Duration = Duration::from_millis(500);

/// How soon the coordinator must hear of a change.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Urgency {
    Routine,
    Urgent,
}

/// What the present connection has not been told yet.
#[derive(Default)]
struct Unsent {
    urgency: Option<Urgency>,
    /// The steps whose entries in the journal have changed.
    steps: BTreeSet<String>,
}

#[derive(Clone)]
pub struct SharedReport {
    report: watch::Sender<Report>,
    /// Each connection gets its own, so that one which is ending takes nothing from the next.
    unsent: Arc<Mutex<watch::Sender<Unsent>>>,
}

impl SharedReport {
    pub fn new(facts: Facts) -> Self {
        Self {
            report: watch::Sender::new(Report {
                facts: Some(facts),
                ..Report::default()
            }),
            unsent: Arc::default(),
        }
    }

    fn unsent(&self) -> MutexGuard<'_, watch::Sender<Unsent>> {
        self.unsent.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Watchers hear only of real changes, which keeps an idle fleet silent. `change` does not see
    /// the journal.
    pub fn update(&self, change: impl FnOnce(&mut Report)) {
        self.update_with(Urgency::Urgent, change);
    }

    pub fn update_with(&self, urgency: Urgency, change: impl FnOnce(&mut Report)) {
        self.report.send_if_modified(|report| {
            let journal = std::mem::take(&mut report.journal);
            let before = report.clone();
            change(report);
            let has_changed = *report != before;
            report.journal = journal;
            if has_changed {
                self.note_news(urgency, None);
            }
            has_changed
        });
    }

    /// Without a fingerprint, the step leaves the journal.
    pub fn set_journal_entry(&self, step: &str, fingerprint: Option<&str>) {
        self.report.send_modify(|report| {
            match fingerprint {
                Some(fingerprint) => report.journal.insert(step.into(), fingerprint.into()),
                None => report.journal.remove(step),
            };
            self.note_news(Urgency::Routine, Some(step));
        });
    }

    /// Call this while the report is locked, so that a feed sees the change and its note together.
    fn note_news(&self, urgency: Urgency, step: Option<&str>) {
        let unsent = self.unsent();
        if unsent.is_closed() {
            return;
        }
        unsent.send_if_modified(|unsent| {
            unsent.steps.extend(step.map(str::to_owned));
            let is_more_urgent = unsent.urgency < Some(urgency);
            if is_more_urgent {
                unsent.urgency = Some(urgency);
            }
            is_more_urgent
        });
    }

    pub fn watch(&self) -> watch::Receiver<Report> {
        self.report.subscribe()
    }

    /// Begins the reports of a new connection. An earlier feed gets no more news.
    pub fn feed(&self) -> Feed {
        let (unsent, news) = watch::channel(Unsent {
            urgency: Some(Urgency::Urgent),
            steps: BTreeSet::new(),
        });
        *self.unsent() = unsent.clone();
        Feed {
            report: self.watch(),
            unsent,
            news,
        }
    }
}

/// The reports of one connection.
#[derive(Clone)]
pub struct Feed {
    report: watch::Receiver<Report>,
    unsent: watch::Sender<Unsent>,
    news: watch::Receiver<Unsent>,
}

impl Feed {
    /// Returns when it is time for the next report.
    pub async fn until_due(&mut self) {
        // The feed holds a sender itself, so these waits cannot fail.
        let _ = self.news.wait_for(|it| it.urgency.is_some()).await;
        let urgent = self.news.wait_for(|it| it.urgency == Some(Urgency::Urgent));
        let _ = tokio::time::timeout(ROUTINE_DELAY, urgent).await;
    }

    pub fn take_whole(&self) -> Message {
        let report = self.report.borrow();
        self.unsent.send_replace(Unsent::default());
        Message::Report(report.clone())
    }

    /// The coordinator must have all earlier messages of this feed, and the first of them whole.
    pub fn take_change(&self) -> Message {
        let current = self.report.borrow();
        let unsent = self.unsent.send_replace(Unsent::default());
        let mut report = Report {
            facts: current.facts.clone(),
            plan: current.plan.clone(),
            journal: Default::default(),
            probes: current.probes.clone(),
            tasks: current.tasks.clone(),
        };
        let mut removed = Vec::new();
        for step in unsent.steps {
            match current.journal.get(&step) {
                Some(fingerprint) => drop(report.journal.insert(step, fingerprint.clone())),
                None => removed.push(step),
            }
        }
        Message::ReportChange(ReportChange {
            report: Some(report),
            removed,
        })
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::PlanState;
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_change_has_only_the_entries_that_changed_and_routine_news_waits_for_more() {
        let report = SharedReport::new(Facts::default());
        for step in ["same", "changes", "leaves"] {
            report.set_journal_entry(step, Some("1"));
        }
        let earlier = report.feed();
        let mut feed = report.feed();
        let began = Instant::now();
        feed.until_due().await;
        assert!(matches!(feed.take_whole(), Message::Report(it) if it.journal.len() == 3));

        report.set_journal_entry("changes", Some("2"));
        report.set_journal_entry("leaves", None);
        earlier.take_change();
        feed.until_due().await;
        assert_eq!(began.elapsed(), ROUTINE_DELAY);
        let Message::ReportChange(change) = feed.take_change() else {
            panic!()
        };
        assert_eq!(change.removed, ["leaves"]);
        let journal = change.report.unwrap().journal;
        assert_eq!(journal, [("changes".into(), "2".into())].into());

        report.update(|report| report.plan = Some(PlanState::default()));
        feed.until_due().await;
        assert_eq!(began.elapsed(), ROUTINE_DELAY);
    }
}
