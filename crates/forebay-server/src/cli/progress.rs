//! Bars and spinners, which show only at a terminal.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use crate::client::{ClientError, Reply};

const SPINNER_TICK: Duration = Duration::from_millis(200);

/// Shows a spinner while a request that can take long is out.
pub async fn with_spinner(
    doing: &'static str,
    request: impl Future<Output = Result<Reply, ClientError>>,
) -> Result<Reply, ClientError> {
    let spinner = ProgressBar::new_spinner().with_style(style("{spinner} {msg}, {elapsed}")).with_message(doing);
    let mut request = std::pin::pin!(request);
    loop {
        if let Ok(outcome) = tokio::time::timeout(SPINNER_TICK, &mut request).await {
            spinner.finish_and_clear();
            return outcome;
        }
        spinner.tick();
    }
}

pub fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the templates are valid")
}
