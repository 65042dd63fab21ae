//! `quorate status`.

use clap::Args;
use quorate::flags::Failure;
use quorate::grpc::schema::to_json;
use quorate_state::proto::own::finding::Severity;
use quorate_state::proto::own::{Finding, MemberOverview, OverviewResponse, Vitals};
use quorate_state::units::show_size;
use serde_json::Value;

use crate::cli::connection::endpoints::Endpoints;
use crate::cli::output::{Output, table};
use crate::cli::process::Exit;

/// How long to wait for the overview. It exceeds the two election timeouts that a member waits for its peers.
const TIMEOUT: std::time::Duration = std::time::Duration::from_secs(15);
/// The exit code for a critical finding. It is 1 because every other failure of a command exits with 1 too.
const EXIT_CRITICAL: u8 = 1;
const EXIT_WARNING: u8 = 3;

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    endpoints: Endpoints,
}

impl Status {
    pub async fn run(self) -> Result<(), Failure> {
        let overview = self.fetch().await?;
        self.output.print(|| with_ids_in_hex(to_json(&overview)), lines(&overview))?;
        match overview.findings.first().map(Finding::severity) {
            None => Ok(()),
            Some(Severity::Warning) => Err(Exit(EXIT_WARNING).into()),
            Some(Severity::Critical) => Err(Exit(EXIT_CRITICAL).into()),
        }
    }

    async fn fetch(&self) -> Result<OverviewResponse, Failure> {
        let client = self.endpoints.builder().await?.build()?;
        let overview = client.0.overview(self.endpoints.command_timeout().unwrap_or(TIMEOUT)).await;
        Ok(overview.unwrap_or_else(|why| {
            let remedy = "Check that the members run, and --endpoints. With auth on, this needs root, and a password needs a quorum.";
            let problem = format!("No member has said how the cluster is ({why}).");
            let findings = vec![Finding { severity: Severity::Critical.into(), problem, remedy: remedy.to_owned() }];
            OverviewResponse { findings, ..OverviewResponse::default() }
        }))
    }
}

/// Rewrites cluster and member ids as hex strings, since many JSON parsers round 64-bit numbers.
fn with_ids_in_hex(mut value: Value) -> Value {
    match &mut value {
        Value::Array(items) => items.iter_mut().for_each(|item| *item = with_ids_in_hex(item.take())),
        Value::Object(fields) => {
            fields.remove("matched");
            for (name, field) in fields {
                let id = field
                    .as_u64()
                    .filter(|_| ["id", "cluster_id", "member_id", "memberID", "leader"].contains(&name.as_str()));
                *field = id.map_or_else(|| with_ids_in_hex(field.take()), |id| format!("{id:x}").into());
            }
        }
        _ => {}
    }
    value
}

fn lines(overview: &OverviewResponse) -> Vec<String> {
    let mut lines = Vec::new();
    let newest = overview.members.iter().flat_map(|member| &member.vitals).max_by_key(|vitals| vitals.applied);
    if let Some(Vitals { revision, keys, leases, znodes, size_bytes, quota_bytes, .. }) = newest {
        let quota = if *quota_bytes == u64::MAX { String::new() } else { format!(" of {}", show_size(*quota_bytes)) };
        let (id, size) = (overview.header.unwrap_or_default().cluster_id, show_size(*size_bytes));
        lines.push(format!(
            "Cluster {id:x}: revision {revision}, {keys} keys, {leases} leases, {znodes} znodes, {size}{quota}\n"
        ));
        let headings = ["MEMBER", "ID", "ROLE", "LAG", "SYNC", "RELEASE", "UP", "CLIENT URLS"].map(str::to_owned);
        lines.extend(table([headings].into_iter().chain(overview.members.iter().map(row))));
        lines.push(String::new());
    }
    for finding in &overview.findings {
        lines.push(format!("{}: {}\n  {}", finding.severity().as_str_name(), finding.problem, finding.remedy));
    }
    lines.extend(overview.findings.is_empty().then(|| "Nothing is wrong.".to_owned()));
    lines
}

fn row(overview: &MemberOverview) -> [String; 8] {
    let member = overview.member.clone().unwrap_or_default();
    let own = |cell: fn(&Vitals) -> String| overview.vitals.as_ref().map_or_else(|| "-".to_owned(), cell);
    [
        member.label(),
        format!("{:x}", member.id),
        overview.role().as_str_name().to_ascii_lowercase(),
        overview.lag.map_or_else(|| "-".to_owned(), |lag| lag.to_string()),
        own(|vitals| format!("{:.1}ms", vitals.sync_micros as f64 / 1000.0)),
        own(|vitals| vitals.release.clone()),
        own(|vitals| match vitals.uptime_ms / 1000 {
            seconds @ ..120 => format!("{seconds}s"),
            seconds @ ..7200 => format!("{}m", seconds / 60),
            seconds @ ..172_800 => format!("{}h", seconds / 3600),
            seconds => format!("{}d", seconds / 86_400),
        }),
        member.client_urls.join(","),
    ]
}
