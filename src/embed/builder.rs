//! The builder that configures a replica, and how it founds or joins its cluster.

use std::path::PathBuf;

use quorate_engine::config::{Bootstrap, Config};
use quorate_host::tls::{ClientRules, ClientTlsSettings, Identity, KeyPair, Protocols, ServerTlsSettings, Trust};
use quorate_log::membership::InitialCluster;
use quorate_log::url::Url;

use super::{Error, Replica, StateMachine};
use crate::server::{PeerConfig, ServerConfig};

/// The settings of a [`Replica`]. It needs either [`founders`](Self::founders) or [`join`](Self::join), which take
/// effect only while the data folder is empty.
#[derive(Clone, Debug)]
#[must_use]
pub struct ReplicaBuilder {
    name: String,
    data_dir: PathBuf,
    founders: Vec<(String, String)>,
    joins_at: Option<String>,
    listen: Option<String>,
    tls: Option<(KeyPair, PathBuf)>,
    snapshot_every: Option<u64>,
    force_new_cluster: bool,
}

fn url(text: &str) -> Result<Url, Error> {
    text.parse().map_err(|bad: quorate_log::url::BadUrl| Error::Invalid(bad.to_string()))
}

impl ReplicaBuilder {
    /// Starts the settings of the replica `name`. `data_dir` is created if needed, and locked while the replica runs.
    pub fn new(name: impl Into<String>, data_dir: impl Into<PathBuf>) -> Self {
        let (founders, joins_at, listen, tls, snapshot_every, force_new_cluster) = Default::default();
        Self {
            name: name.into(),
            data_dir: data_dir.into(),
            founders,
            joins_at,
            listen,
            tls,
            snapshot_every,
            force_new_cluster,
        }
    }

    /// Bootstraps a new cluster from these replicas, this one among them. Each is a name and a URL, such as
    /// `http://10.0.0.1:7000`. All founders must be given the same list.
    pub fn founders(mut self, founders: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>) -> Self {
        self.founders = founders.into_iter().map(|(name, url)| (name.into(), url.into())).collect();
        self
    }

    /// Joins an existing cluster: the replica waits at `url`, which must be given to [`Replica::add_peer`] there.
    pub fn join(self, url: impl Into<String>) -> Self {
        Self { joins_at: Some(url.into()), ..self }
    }

    /// Sets the URL to listen on, if it differs from the URL by which the other replicas reach this one.
    pub fn listen(self, url: impl Into<String>) -> Self {
        Self { listen: Some(url.into()), ..self }
    }

    /// Sets the PEM files for `https` URLs: this replica's certificate and key, and the CAs that sign all replicas'
    /// certificates. Without TLS, replicas still authenticate each other, but their traffic can be read.
    pub fn tls(self, cert_file: impl Into<PathBuf>, key_file: impl Into<PathBuf>, ca_file: impl Into<PathBuf>) -> Self {
        Self { tls: Some((KeyPair { cert_file: cert_file.into(), key_file: key_file.into() }, ca_file.into())), ..self }
    }

    /// Sets how many commands pass between snapshots, if the log has also grown in proportion. The default is 100,000.
    pub fn snapshot_every(self, commands: u64) -> Self {
        Self { snapshot_every: Some(commands.max(1)), ..self }
    }

    /// Recovers from a permanent loss of quorum: this replica's whole log becomes a new cluster of one, which shuts the
    /// old replicas out. Commands that never reached this replica are lost. Stop all survivors first. The setting acts
    /// once, and again only after a start without it.
    pub fn force_new_cluster(self) -> Self {
        Self { force_new_cluster: true, ..self }
    }

    /// Starts the replica on its own threads, and returns at once. Use [`Replica::ready`] to wait for it.
    pub fn start<M: StateMachine>(self) -> Result<Replica<M>, Error> {
        let (bootstrap, own) = self.bootstrap(M::NAME)?;
        let listen = self.listen.as_deref().map_or(Ok(own.clone()), url)?;
        if [own.tls, listen.tls] != [self.tls.is_some(); 2] {
            return Err(Error::Invalid("https URLs and a call of `tls` need each other".to_owned()));
        }
        let mut peers = PeerConfig::plain(vec![listen]);
        if let Some((pair, ca_file)) = self.tls {
            let (identity, trust) = (Some(pair.clone()), Trust::CaFile(ca_file.clone()));
            peers.outgoing_tls = ClientTlsSettings { identity, trust, ..ClientTlsSettings::default() };
            let clients = Some(ClientRules { ca_file, ..ClientRules::default() });
            peers.incoming_tls =
                Some(ServerTlsSettings { identity: Identity::Given(pair), clients, protocols: Protocols::default() });
        }
        let mut engine = Config::new(self.name, vec![own.to_string()], bootstrap);
        engine.force_new_cluster = self.force_new_cluster;
        engine.limits.snapshot_commands = self.snapshot_every.unwrap_or(engine.limits.snapshot_commands);
        Replica::start(ServerConfig { data_dir: self.data_dir, wal_dir: None, peers, engine })
    }

    /// Returns how the replica founds or joins its cluster, and its own URL.
    fn bootstrap(&self, machine: &str) -> Result<(Bootstrap, Url), Error> {
        if machine.is_empty() {
            return Err(Error::Invalid("the state machine's NAME is empty".to_owned()));
        }
        match (&self.joins_at, self.founders.is_empty()) {
            (Some(own), true) => {
                return Ok((Bootstrap::Join { others: Vec::new(), join_listener: Default::default() }, url(own)?));
            }
            (None, false) => {}
            _ => return Err(Error::Invalid("a replica needs either `founders` or `join`".to_owned())),
        }
        let founders = self.founders.iter().map(|(name, text)| Ok((name.clone(), url(text)?.to_string())));
        let cluster = InitialCluster::new(&format!("machine {machine}"), founders.collect::<Result<Vec<_>, Error>>()?);
        let cluster = cluster.map_err(|shared| Error::Invalid(shared.to_string()))?;
        let member =
            cluster.member(&self.name).ok_or_else(|| Error::Invalid(format!("no founder is named {:?}", self.name)))?;
        let own = url(&member.peer_urls[0])?;
        Ok((Bootstrap::found(&cluster, member), own))
    }
}
