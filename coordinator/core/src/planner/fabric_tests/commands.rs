//! `muster fabric test` and `muster fabric cancel`, and the fabric's part of `muster node resume`.

use super::{settings, standing};
use crate::model::{FabricRecord, TestRequest, Time};
use crate::planner::actions::Action;
use crate::planner::commands::Answer;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::operations::requests::commands::{select, subject};
use crate::planner::{Declined, Selection};

fn edit(cx: &Context, node: EnrolledNode, change: impl FnOnce(&mut FabricRecord)) -> Action {
    let mut record = cx.fabric_tests.record_of(node.name).clone();
    change(&mut record);
    Action::SetFabric(node.name.clone(), Box::new(record))
}

/// Without a selection, this is for all pools that have `infiniband.test`.
pub(crate) fn test(
    cx: &Context,
    selection: Option<&Selection>,
    request: TestRequest,
) -> Result<Answer, Declined> {
    let is_testable = |node: &EnrolledNode| settings(node.pool).is_some();
    let nodes = match selection {
        Some(selection) => select(cx, selection)?,
        None => cx.nodes().filter(is_testable).collect(),
    };
    if nodes.is_empty() || !nodes.iter().all(is_testable) {
        return Err(Declined(
            "only nodes of a pool with `infiniband.test` can be tested; add `test: {}` there, and run `muster apply`"
                .to_owned(),
        ));
    }
    let busy = match request {
        TestRequest::IfIdle => " Nodes that have work are left out, unless you add --yes.",
        TestRequest::DespiteWork => "",
    };
    let message = format!(
        "the ports of {} will be tested; `muster wait` follows that, and `muster fabric report` has the results.{busy}",
        subject(&nodes)
    );
    let ask = |node: &EnrolledNode| edit(cx, *node, |record| record.request = Some(request));
    Ok(Answer::new(message, Vec::from_iter(nodes.iter().map(ask))))
}

pub(crate) fn cancel(cx: &Context) -> Answer {
    let requested = cx.nodes().filter(|node| standing::is_requested(cx, *node));
    let withdraw = |node| edit(cx, node, |record| record.request = None);
    let mut actions = Vec::from_iter(requested.map(withdraw));
    actions.push(Action::AbortFabricTests);
    let message = "all tests are stopped. Those of new nodes begin again, unless `muster node resume` lets the nodes in.";
    Answer::new(message.to_owned(), actions)
}

/// Lets a node take work that has failed its test, or waits for one.
pub(crate) fn waive(cx: &Context, node: EnrolledNode) -> Option<Action> {
    let record = cx.fabric_tests.record_of(node.name);
    let has_failed = !record.is_waived && record.ports.iter().any(|it| !it.verdict.lets_node_in());
    (has_failed || standing::holds(cx, node))
        .then(|| edit(cx, node, |record| record.is_waived = true))
}

/// Asks for the first test since that time at once, and for each further one after a pause.
pub(crate) fn retest(cx: &Context, node: EnrolledNode, since: Time, now: Time) -> Option<Action> {
    let record = cx.fabric_tests.record_of(node.name);
    let is_due = record.tried < since || super::participants::has_paused(record, now);
    let requested = FabricRecord {
        request: Some(TestRequest::IfIdle),
        ..record.clone()
    };
    is_due.then(|| Action::SetFabric(node.name.clone(), Box::new(requested)))
}
