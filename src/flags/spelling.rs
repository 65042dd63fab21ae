//! Guesses which setting an unknown key or variable was meant to be.

/// The flags whose loss to a typo would let in more than was meant, or start the member on other data.
const VITAL: &str = "config-file data-dir wal-dir initial-cluster initial-cluster-state host-whitelist cipher-suites \
    tls-min-version trusted-ca-file client-cert-auth client-crl-file client-cert-allowed-cn \
    client-cert-allowed-hostname peer-trusted-ca-file peer-client-cert-auth peer-crl-file peer-cert-allowed-cn \
    peer-cert-allowed-hostname";
/// The most typos in a guess that counts as certain. Two can also turn a flag into another program's variable, as from
/// `client-cert-auth` to `client-cert-path`.
const CERTAIN_TYPOS_MAX: usize = 1;
const TYPOS_MAX: usize = 2;
const LETTERS_PER_TYPO_MIN: usize = 4;

/// The setting that a misspelt key or variable was probably meant to be.
pub struct Suggestion {
    /// The right spelling.
    pub key: String,
    pub flag: String,
    typos: usize,
}

impl Suggestion {
    /// Whether the member must not start without the setting that was meant.
    pub fn is_vital(&self, has_data_dir: bool) -> bool {
        let names_the_folder = self.flag == "name" && !has_data_dir;
        self.typos <= CERTAIN_TYPOS_MAX && (names_the_folder || VITAL.split_whitespace().any(|flag| flag == self.flag))
    }
}

/// Whether this key of a `*-transport-security` section decides who is let in.
pub fn is_access_control_key(key: &str) -> bool {
    let flags = ["peer-", "peer-cert-"].map(|prefix| format!("{prefix}{}", key.to_lowercase()));
    VITAL.split_whitespace().any(|vital| flags.iter().any(|flag| flag == vital))
}

/// Counts the wrong, missing, extra or swapped letters, or returns `None` if there are many. Case and punctuation are
/// ignored.
pub fn typos(written: &str, right: &str) -> Option<usize> {
    let [written, right] = [written, right].map(|text| {
        let letters: String = text.chars().filter(|each| each.is_alphanumeric()).collect();
        letters.to_lowercase().trim_start_matches("experimental").to_owned()
    });
    let most = TYPOS_MAX.min(right.len() / LETTERS_PER_TYPO_MIN);
    let is_comparable = written.len().abs_diff(right.len()) <= most;
    is_comparable.then(|| strsim::osa_distance(&written, &right)).filter(|&typos| typos <= most)
}

/// Finds the closest of the `known` spellings, each given with its flag. A key of the form `section.key` may also be in
/// the wrong section.
pub fn guess(written: &str, known: &[(String, String)]) -> Option<Suggestion> {
    // Early releases of etcd called `trusted-ca-file` just `ca-file`.
    let written = &*written.replace(".ca-file", ".trusted-ca-file");
    let forms = [written].into_iter().chain(written.split_once('.').map(|(_, key)| key));
    let near = forms.flat_map(|form| known.iter().filter_map(move |(key, flag)| Some((typos(form, key)?, key, flag))));
    near.min_by_key(|&(typos, ..)| typos).map(|(typos, key, flag)| Suggestion {
        key: key.clone(),
        flag: flag.clone(),
        typos,
    })
}
