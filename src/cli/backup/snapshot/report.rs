//! A backup's status, in the forms that etcdutl prints.

use clap::ValueEnum;
use quorate_state::backup::restore::Status;

const HEADINGS: [&str; 4] = ["HASH", "REVISION", "TOTAL KEYS", "TOTAL SIZE"];

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Simple,
    Json,
    Table,
    Fields,
}

impl Format {
    pub fn render(self, &Status { hash, revision, keys, file_bytes }: &Status) -> String {
        let cells = [format!("{hash:x}"), revision.to_string(), keys.to_string(), size(file_bytes)];
        match self {
            Self::Simple => cells.join(", "),
            Self::Json => {
                format!(r#"{{"hash":{hash},"revision":{revision},"totalKey":{keys},"totalSize":{file_bytes}}}"#)
            }
            Self::Table => table(cells),
            Self::Fields => {
                format!("\"Hash\" : {hash}\n\"Revision\" : {revision}\n\"Keys\" : {keys}\n\"Size\" : {file_bytes}")
            }
        }
    }
}

fn table(cells: [String; 4]) -> String {
    let width = |column: usize| cells[column].len().max(HEADINGS[column].len());
    let line = |edge: &str, cell: &dyn Fn(usize) -> String| {
        format!("{edge}{}{edge}", (0..cells.len()).map(cell).collect::<Vec<_>>().join(edge))
    };
    let rule = line("+", &|column| "-".repeat(width(column) + 2));
    let headings = line("|", &|column| format!(" {:^1$} ", HEADINGS[column], width(column)));
    let values = line("|", &|column| format!(" {:>1$} ", cells[column], width(column)));
    format!("{rule}\n{headings}\n{rule}\n{values}\n{rule}")
}

/// Formats a size in powers of 1,000, with a decimal place only below 10.
fn size(bytes: u64) -> String {
    const UNITS: [&str; 5] = ["B", "kB", "MB", "GB", "TB"];
    let power = (bytes.max(1).ilog(1000) as usize).min(UNITS.len() - 1);
    let scaled = bytes as f64 / 1000_f64.powi(power as i32);
    format!("{scaled:.*} {}", usize::from(power > 0 && scaled < 9.95), UNITS[power])
}

#[cfg(test)]
mod tests {
    use quorate_state::Revision;

    use super::*;

    #[test]
    fn each_form_has_all_four_figures() {
        let status = Status { hash: 0x575d72f2, revision: Revision(2), keys: 7, file_bytes: 20480 };
        assert_eq!(Format::Simple.render(&status), "575d72f2, 2, 7, 20 kB");
        assert_eq!(Format::Json.render(&status), r#"{"hash":1465742066,"revision":2,"totalKey":7,"totalSize":20480}"#);
        let fields = "\"Hash\" : 1465742066\n\"Revision\" : 2\n\"Keys\" : 7\n\"Size\" : 20480";
        assert_eq!(Format::Fields.render(&status), fields);
        let rule = "+----------+----------+------------+------------+";
        let headings = "|   HASH   | REVISION | TOTAL KEYS | TOTAL SIZE |";
        let values = "| 575d72f2 |        2 |          7 |      20 kB |";
        assert_eq!(Format::Table.render(&status), [rule, headings, rule, values, rule].join("\n"));
        assert_eq!([0, 544, 2_100_000].map(size), ["0 B", "544 B", "2.1 MB"]);
    }
}
