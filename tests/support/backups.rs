//! Saves and restores with `quorate snapshot`.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::cluster::{Cluster, Member};
use super::process::{output_of, quorate};

impl Member {
    /// Saves a backup beside the member's data folder, and returns its path.
    pub async fn save(&self, flags: &[&str]) -> PathBuf {
        let (file, mut command) = (self.data_dir.with_file_name("backup.db"), quorate());
        command.args(["snapshot", "save", "--dial-timeout=60s", "--endpoints", &self.client_port.url().to_string()]);
        assert_eq!(output_of(command.arg(&file).args(flags)).await, format!("Snapshot saved at {}\n", file.display()));
        file
    }

    pub fn restore_command(&self, file: &Path, flags: &[&str]) -> Command {
        let mut command = quorate();
        command.args(["snapshot", "restore"]).arg(file).arg("--data-dir").arg(&self.data_dir);
        command.args(["--name", &self.name, "--initial-cluster", &self.founders]);
        command.args(["--initial-advertise-peer-urls", &self.peer_port.url().to_string()]).args(flags);
        command
    }

    pub async fn restore(&self, file: &Path, flags: &[&str]) {
        output_of(&mut self.restore_command(file, flags)).await;
    }
}

impl Cluster {
    pub async fn start_from(file: &Path, size: usize, restore_flags: &[&str]) -> Self {
        let mut cluster = Self::new(size, &[]);
        for member in cluster.iter() {
            member.restore(file, restore_flags).await;
        }
        cluster.start_all().await;
        cluster
    }
}
