//! Renders a run as one HTML page: a timeline of roles, faults and operations, with any violations.

use std::fmt::{self, Display, Write};
use std::time::Duration;

use crate::Outcome;
use crate::journal::{Moment, TimelineEvent};
use crate::workload::Failure;

const WIDTH: f64 = 1400.0;
const MARGIN: f64 = 90.0;
const LANE_HEIGHT: f64 = 84.0;
const AXIS_HEIGHT: f64 = 24.0;
const STYLE: &str = include_str!("report.css");
const LEGEND: [&str; 10] =
    ["Leader", "Follower", "Starting", "Leaderless", "Repairing", "Paused", "Down", "fault", "refused", "unknown"];

/// Displays its content with HTML's special characters escaped.
struct Text<T>(T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.to_string().chars().try_for_each(|character| match character {
            '<' | '>' | '&' | '"' | '\'' => write!(formatter, "&#{};", character as u32),
            plain => formatter.write_char(plain),
        })
    }
}

/// Displays a run's outcome as an HTML page.
pub struct Report<'a>(pub &'a Outcome);

impl Display for Report<'_> {
    fn fmt(&self, page: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Outcome { plan, violations, history, simulated, trace_hash, .. } = self.0;
        let (seed, members, operations) = (plan.seed, plan.setup.members, history.operations.len());
        writeln!(
            page,
            "<!doctype html><html lang=en><meta charset=utf-8><title>Seed {seed}</title><style>{STYLE}</style>"
        )?;
        let verdict = violations.first().map_or("clean", |violation| violation.checker);
        writeln!(page, "<h1>Seed {seed}: {}</h1>", Text(verdict))?;
        writeln!(
            page,
            "<p>{members} members, {} faults, {operations} operations, {simulated:.1?} simulated, trace {trace_hash:016x}. \
             Point at anything for details.",
            plan.faults.len(),
        )?;
        for violation in violations {
            writeln!(page, "<div class=violation><b>{}</b><ul>", Text(violation))?;
            for &at in violation.operations.iter().rev().take(20).rev() {
                writeln!(page, "<li>{}", Text(&history.operations[at]))?;
            }
            writeln!(page, "</ul></div>")?;
        }
        page.write_str("<p class=legend>")?;
        LEGEND
            .iter()
            .try_for_each(|class| write!(page, "<span><i class={class}></i>{}</span>", class.to_lowercase()))?;
        page.write_str("</p>")?;
        self.chart(page)?;
        self.table(page)?;
        writeln!(
            page,
            "<details><summary>Set-up</summary><pre>{}</pre></details>",
            Text(format!("{:#?}\n{:#?}", plan.setup, plan.mix))
        )
    }
}

impl Report<'_> {
    fn x(&self, time: Duration) -> f64 {
        MARGIN + (WIDTH - MARGIN - 10.0) * (time.as_secs_f64() / self.0.simulated.as_secs_f64()).min(1.0)
    }

    fn bar(
        &self,
        page: &mut impl Write,
        class: &str,
        times: [Duration; 2],
        [y, height]: [f64; 2],
        title: impl Display,
    ) -> fmt::Result {
        let (x, title) = (self.x(times[0]), Text(title));
        let width = (self.x(times[1]) - x).max(1.5);
        writeln!(
            page,
            r#"<rect class="{class}" x="{x:.1}" y="{y}" width="{width:.1}" height="{height}"><title>{title}</title></rect>"#
        )
    }

    fn chart(&self, page: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = self.0;
        let lane_top = |host: usize| AXIS_HEIGHT + 14.0 + LANE_HEIGHT * host as f64;
        let height = lane_top(outcome.plan.setup.members);
        writeln!(page, r#"<svg viewBox="0 0 {WIDTH} {height}" role="img" aria-label="Timeline">"#)?;
        for second in (0..=outcome.simulated.as_secs()).step_by(5) {
            let x = self.x(Duration::from_secs(second));
            writeln!(
                page,
                r#"<path class="grid" d="M{x:.1} 16V{height}"/><text x="{x:.1}" y="12" text-anchor="middle">{second} s</text>"#
            )?;
        }
        for host in 0..outcome.plan.setup.members {
            writeln!(page, r#"<text x="0" y="{}">member {host}</text>"#, lane_top(host) + 36.0)?;
        }
        for (position, Moment { at, host, event }) in outcome.timeline.iter().enumerate() {
            let top = host.map_or(AXIS_HEIGHT - 4.0, lane_top);
            match event {
                TimelineEvent::Role(role) => {
                    let is_next_role =
                        |later: &&Moment| later.host == *host && matches!(later.event, TimelineEvent::Role(_));
                    let until = outcome.timeline[position + 1..]
                        .iter()
                        .find(is_next_role)
                        .map_or(outcome.simulated, |next| next.at);
                    self.bar(
                        page,
                        &format!("{role:?}"),
                        [*at, until],
                        [top + 22.0, 20.0],
                        format!("{role:?} from {at:.3?}"),
                    )?;
                }
                TimelineEvent::Fault { kind, lasts } => {
                    let row = host.map_or(0.0, |_| (position % 3) as f64 * 7.0);
                    self.bar(page, "fault", [*at, *at + *lasts], [top + row, 6.0], format!("{at:.3?}: {kind:?}"))?;
                }
                TimelineEvent::Note(text) => {
                    let place = if host.is_some() { [top + 22.0, 20.0] } else { [top, height - top] };
                    self.bar(page, "note", [*at, *at], place, format!("{at:.3?}: {text}"))?;
                }
            }
        }
        for (at, operation) in outcome.history.operations.iter().enumerate() {
            let (class, height) = match &operation.result {
                _ if outcome.violations.iter().any(|violation| violation.operations.contains(&at)) => {
                    ("violating", 12.0)
                }
                Ok(_) => ("answered", 3.0),
                Err(Failure::Refused(_)) => ("refused", 3.0),
                Err(Failure::Unknown(_)) => ("unknown", 3.0),
            };
            let y = lane_top(operation.member) + 45.0 + (operation.client % 7) as f64 * 4.0;
            self.bar(page, class, [operation.began, operation.ended], [y, height], operation)?;
        }
        for violation in &outcome.violations {
            self.bar(page, "violating", [violation.at; 2], [16.0, height], violation)?;
        }
        page.write_str("</svg>")
    }

    fn table(&self, page: &mut fmt::Formatter<'_>) -> fmt::Result {
        page.write_str("<table><tr><th>Time<th>Member<th>What happened")?;
        for Moment { at, host, event } in &self.0.timeline {
            let (class, text) = match event {
                TimelineEvent::Role(role) => ("role", format!("is now {role:?}").to_lowercase()),
                TimelineEvent::Fault { kind, lasts } => ("struck", format!("{kind:?}, for {lasts:.2?}")),
                TimelineEvent::Note(text) => ("", text.clone()),
            };
            let host = host.map_or_else(|| "all".to_owned(), |host| host.to_string());
            writeln!(page, r#"<tr class="{class}"><td>{:.3} s<td>{host}<td>{}"#, at.as_secs_f64(), Text(text))?;
        }
        page.write_str("</table>")
    }
}
