//! Lists the console's files, so that the binary can include them.

use std::error::Error;
use std::path::Path;

const CONSOLE: &str = "src/http/console/assets";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={CONSOLE}");
    let mut names =
        std::fs::read_dir(CONSOLE)?.map(|entry| entry.map(|entry| entry.file_name())).collect::<Result<Vec<_>, _>>()?;
    names.sort();
    let entry =
        |name| format!(r#"({name:?}, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/{CONSOLE}/", {name:?}))),"#);
    let list = format!("&[{}]", String::from_iter(names.iter().map(entry)));
    Ok(std::fs::write(Path::new(&std::env::var("OUT_DIR")?).join("console.rs"), list)?)
}
