//! The JSON that the page asks for. `page/types.d.ts` describes it.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use muster_proto::dial::Channel;
use muster_proto::v1::operator_client::OperatorClient;
use muster_proto::v1::{Event, ExplainRequest, HistoryRequest, LogLine, OverviewRequest, Status};
use serde::Serialize;
use serde_json::json;
use tonic::Code;

use super::feed::{Feed, Unavailable};
use crate::client::ClientError;

const LOG_LINES: u32 = 300;
const EVENTS: u32 = 30;

impl IntoResponse for Unavailable {
    fn into_response(self) -> Response {
        (StatusCode::BAD_GATEWAY, self.0).into_response()
    }
}

#[derive(Serialize)]
struct StatusAnswer<'a> {
    serial: u64,
    /// This is absent if the tab has it already, or if none has come yet.
    status: Option<&'a Status>,
    confirmation: Option<ConfirmationAnswer>,
    trouble: &'a str,
}

/// How long ago the coordinator confirmed the status, and what its clock showed then.
#[derive(Serialize)]
struct ConfirmationAnswer {
    age_ms: u128,
    now_ms: u64,
}

/// Answers at once, whatever the coordinator does. `seen` is the serial of the tab's own status.
pub async fn status(State(feed): State<Arc<Feed>>, Path(seen): Path<u64>) -> Response {
    let latest = feed.latest();
    let answer = StatusAnswer {
        serial: latest.serial,
        status: latest.status.as_deref().filter(|_| latest.serial != seen),
        confirmation: latest.confirmation.map(|it| ConfirmationAnswer {
            age_ms: it.age().as_millis(),
            now_ms: it.now_ms,
        }),
        trouble: &latest.trouble,
    };
    Json(answer).into_response()
}

pub async fn overview(State(feed): State<Arc<Feed>>) -> Result<impl IntoResponse, Unavailable> {
    let mut coordinator = feed.coordinator().await?;
    let overview = coordinator.overview(OverviewRequest::default()).await?;
    let events = last_events(coordinator, "").await?;
    Ok(Json(
        json!({"overview": overview.into_inner(), "events": events}),
    ))
}

/// All that is known of one node. A node that has been removed still has its events and its output.
pub async fn node(
    State(feed): State<Arc<Feed>>,
    Path(name): Path<String>,
) -> Result<impl IntoResponse, Unavailable> {
    let coordinator = feed.coordinator().await?;
    let (mut for_explanation, mut for_overview) = (coordinator.clone(), coordinator.clone());
    let (explanation, overview, events, log) = tokio::join!(
        for_explanation.explain(ExplainRequest { name: name.clone() }),
        for_overview.overview(OverviewRequest { node: name.clone() }),
        last_events(coordinator.clone(), &name),
        last_output(coordinator, &name),
    );
    let mut gaps = Gaps::default();
    let explanation = gaps.allow(explanation)?.map(tonic::Response::into_inner);
    let overview = gaps.allow(overview)?.map(tonic::Response::into_inner);
    let events = gaps.allow(events)?.unwrap_or_default();
    let log = gaps.allow(log)?.unwrap_or_default();
    Ok(Json(json!({
        "explanation": explanation,
        "overview": overview,
        "events": events,
        "log": log,
        "gaps": gaps.0,
    })))
}

/// The reasons why parts of an answer are missing.
#[derive(Default)]
struct Gaps(Vec<String>);

impl Gaps {
    /// Notes that the coordinator does not have this part. Any other error fails the whole answer.
    fn allow<T>(&mut self, part: Result<T, tonic::Status>) -> Result<Option<T>, ClientError> {
        let status = match part {
            Ok(part) => return Ok(Some(part)),
            Err(status) => status,
        };
        let is_gap = matches!(
            status.code(),
            Code::NotFound | Code::InvalidArgument | Code::FailedPrecondition | Code::DataLoss
        );
        let error = ClientError::from(status);
        if !is_gap {
            return Err(error);
        }
        let reason = error.to_string();
        if !self.0.contains(&reason) {
            self.0.push(reason);
        }
        Ok(None)
    }
}

fn tail(node: &str, count: u32) -> HistoryRequest {
    HistoryRequest {
        node: node.to_owned(),
        tail: Some(count),
        ..HistoryRequest::default()
    }
}

/// With an empty name, these are the events of the whole cluster.
async fn last_events(
    mut coordinator: OperatorClient<Channel>,
    node: &str,
) -> Result<Vec<Event>, tonic::Status> {
    let mut pages = coordinator.events(tail(node, EVENTS)).await?.into_inner();
    Ok(pages.message().await?.unwrap_or_default().events)
}

async fn last_output(
    mut coordinator: OperatorClient<Channel>,
    node: &str,
) -> Result<Vec<LogLine>, tonic::Status> {
    let mut pages = coordinator.logs(tail(node, LOG_LINES)).await?.into_inner();
    Ok(pages.message().await?.unwrap_or_default().lines)
}
