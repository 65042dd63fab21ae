//! Checks that no files import each other in a cycle. A module and its submodules may refer to each other freely.

use std::collections::{BTreeMap, BTreeSet};

use super::source::{Name, Source, read_crate};

fn imports_of<'a>(modules: &'a BTreeMap<Name, Source>, from: &'a Name) -> impl Iterator<Item = &'a Name> {
    let file_of = |name: &Name| (1..=name.len()).rev().find_map(|length| modules.get_key_value(&name[..length]));
    let files = modules[from].names.iter().filter_map(file_of).map(|(to, _)| to);
    files.filter(|to| !to.starts_with(from) && !from.starts_with(to))
}

fn modules_in_circles(modules: &BTreeMap<Name, Source>) -> Vec<String> {
    let reaches_itself = |start: &&Name| {
        let (mut reached, mut next) = (BTreeSet::new(), vec![*start]);
        while let Some(module) = next.pop() {
            next.extend(imports_of(modules, module).filter(|&to| reached.insert(to)));
        }
        reached.contains(start)
    };
    modules.keys().filter(reaches_itself).map(|module| module.join("::")).collect()
}

#[test]
fn no_crate_has_a_circle() {
    let crates = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/crates")).unwrap();
    let roots = crates.map(|entry| format!("{}/src/lib.rs", entry.unwrap().path().display()));
    for root in roots.chain(["src/lib.rs", "src/main.rs", "sim/src/lib.rs"].map(str::to_owned)) {
        assert_eq!(modules_in_circles(&read_crate(&root)), [""; 0], "in {root}");
    }
}

#[test]
fn a_circle_is_caught_and_a_parent_is_no_part_of_one() {
    let files = [
        ("crate::a", "use crate::b::B;"),
        ("crate::b", "mod inner; fn f() { super::c::g() }"),
        ("crate::b::inner", "use super::B;"),
        ("crate::c", "use crate::{a::A, d::D};"),
        ("crate::d", ""),
    ];
    let modules = files.map(|(path, text)| {
        let module: Name = path.split("::").map(str::to_owned).collect();
        (module.clone(), Source::parse(&module, text))
    });
    assert_eq!(modules_in_circles(&modules.into()), ["crate::a", "crate::b", "crate::c"]);
}
