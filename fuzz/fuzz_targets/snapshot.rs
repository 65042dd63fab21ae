//! Fuzzes snapshot loading: any file is either reported as damaged or gives a usable store.

#![no_main]

use bytes::Bytes;
use quorate_fuzz::exercise::Exercise;
use quorate_fuzz::input::Input;
use quorate_fuzz::snapshots::NAME;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_state::Store;

fn scrub(bytes: Bytes) -> Result<(), Damage> {
    let (file, mut next) = (SnapshotFile::open(NAME, bytes)?, Some(0));
    while let Some(offset) = next {
        next = file.scrub(offset, 100)?;
    }
    Ok(())
}

fn load_and_use(bytes: Bytes, input: &mut Input) -> Result<(), Damage> {
    Exercise::new(Store::load(&SnapshotFile::open(NAME, bytes)?)?, None).run(input)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let input = &mut Input(bytes);
    let bytes = match input.below(8) {
        0 => input.rest(),
        1 => {
            let sound = input.true_snapshot().bytes().clone();
            let mut bytes = sound.to_vec();
            input.damage(&mut bytes);
            assert_eq!(scrub(bytes.clone().into()).is_ok(), bytes == sound);
            bytes.into()
        }
        _ => {
            let meta = input.maybe(Input::message).unwrap_or_default();
            input.forged_snapshot(meta)
        }
    };
    for damage in [scrub(bytes.clone()), load_and_use(bytes, input)].into_iter().filter_map(Result::err) {
        assert_eq!(damage.file, NAME);
    }
});
