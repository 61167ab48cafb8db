//! What concerns the whole server: metrics, backups and the API's description.

use std::io;
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use axum::body::Body;
use axum::response::IntoResponse;
use futures_util::StreamExt;
use http::header::{CONTENT_DISPOSITION, CONTENT_LENGTH, CONTENT_TYPE};
use http::{Method, StatusCode};
use tokio::fs::File;
use tokio_util::io::ReaderStream;

use crate::http::metrics::{self, View};
use crate::http::{Access, Answer, Call, Problem, Route, openapi, raw_json_answer};

const SQLITE: &str = "application/vnd.sqlite3";
/// Within the data directory.
const BACKUP_FOLDER: &str = "backup-in-progress";
const BACKUP_TURN_WAIT: Duration = Duration::from_secs(5);
const BACKUP_CHUNK_BYTES: usize = 256 * 1024;

pub fn routes() -> [Route; 3] {
    [
        Route::new(Method::GET, "/metrics", Access::Monitor, scrape)
            .about("getMetrics", "Scrape metrics", "This server's topics, subscriptions, back ends and findings.")
            .gives_other(200, "Prometheus text.", Some("text/plain")),
        Route::new(Method::GET, "/v1/backup", Access::Admin, backup)
            .about(
                "backup",
                "Download a backup",
                "A consistent copy of the embedded store, one at a time. The data directory needs room for it while \
                 it is sent. To restore, put it in an empty data directory as `forebay.db`.",
            )
            .gives_other(200, "The copy.", Some(SQLITE))
            .refuses(&[409, 500, 503, 507]),
        Route::new(Method::GET, "/openapi.json", Access::AnyToken, describe)
            .about("getOpenApi", "Describe the API", "As OpenAPI 3.1.")
            .gives_other(200, "The description.", Some("application/json")),
    ]
}

async fn scrape(call: Arc<Call>) -> Answer {
    let app = call.app.clone();
    let budget: View = Arc::new(move |_, encoder| app.budget.write_metrics(&app.engine, encoder));
    let (sums, awake) = (call.app.engine.unmonitored().await, call.app.engine.subscriptions_awake());
    let sums: View = Arc::new(move |_, encoder| metrics::summed_metrics(&sums, awake, encoder));
    let mut views = vec![Arc::new(metrics::forebay_metrics), sums, budget];
    views.extend(call.app.extra_metrics.read().iter().cloned());
    metrics::scrape(call.app.engine.monitored_snapshot(), views)
}

async fn describe(_call: Arc<Call>) -> Answer {
    static DOCUMENT: LazyLock<String> = LazyLock::new(|| openapi::document(&crate::http::routes()).to_string());
    Ok(raw_json_answer(StatusCode::OK, DOCUMENT.as_str()))
}

async fn backup(call: Arc<Call>) -> Answer {
    let turn = tokio::time::timeout(BACKUP_TURN_WAIT, call.app.backup_turn.clone().lock_owned()).await;
    let turn = turn.map_err(|_| Problem::new(StatusCode::CONFLICT, "another backup is in progress"))?;
    // A task of its own cleans up even if the client leaves. The open file outlives its name.
    let copying = tokio::spawn(async move {
        let copy = copy_store(&call).await;
        remove_unfinished_backup(&call.app.data_dir);
        (copy, turn)
    });
    let (copy, turn) = copying.await.map_err(Problem::internal)?;
    let (file, length) = copy?;
    let chunks = ReaderStream::with_capacity(file, BACKUP_CHUNK_BYTES).inspect(move |_| {
        let _held_until_sent = &turn;
    });
    let headers = [(CONTENT_TYPE, SQLITE), (CONTENT_DISPOSITION, "attachment; filename=\"forebay.db\"")];
    Ok((headers, [(CONTENT_LENGTH, length)], Body::from_stream(chunks)).into_response())
}

async fn copy_store(call: &Call) -> Result<(File, u64), Problem> {
    let failed = |error: io::Error| {
        let full = error.kind() == io::ErrorKind::StorageFull;
        let status = if full { StatusCode::INSUFFICIENT_STORAGE } else { StatusCode::INTERNAL_SERVER_ERROR };
        Problem::new(status, format!("cannot make the copy in the data directory: {error}"))
    };
    let folder = call.app.data_dir.join(BACKUP_FOLDER);
    tokio::fs::create_dir_all(&folder).await.map_err(failed)?;
    let path = folder.join("forebay.db");
    call.engine().backup(&path).await?;
    let file = File::open(&path).await.map_err(failed)?;
    let length = file.metadata().await.map_err(failed)?.len();
    Ok((file, length))
}

pub fn remove_unfinished_backup(data_dir: &Path) {
    let folder = data_dir.join(BACKUP_FOLDER);
    match std::fs::remove_dir_all(&folder) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!(folder = %folder.display(), %error, "cannot remove a backup's working copy");
        }
        _ => {}
    }
}
