//! Checks the answers to the four-letter words against the model of a member's connections.

use std::time::Duration;

use quorate_log::MemberId;
use quorate_state::zookeeper::Znodes;
use quorate_state::zookeeper::clients::Clients;
use quorate_state::zookeeper::words::{Facts, Followers, FourLetterWord, Mode};

use super::expected::ExpectedClients;
use super::{Verdict, same};
use crate::dice::Dice;

const MODES: [(Mode, &str); 3] =
    [(Mode::Standalone, "standalone"), (Mode::Leader, "leader"), (Mode::Follower, "follower")];

pub fn check(dice: &mut Dice, expected: &ExpectedClients, znodes: &Znodes, clients: &Clients) -> Verdict {
    let [voters, synced, learners, port, id, tick_ms, max_ms, uptime_ms] = [(); 8].map(|()| dice.below(1000));
    let ((mode, mode_name), is_serving) = (dice.pick(&MODES), dice.percent(85));
    let ms = |count: usize| Duration::from_millis(count as u64);
    let facts = Facts {
        id: MemberId(2 * id as u64),
        name: "one",
        mode: is_serving.then_some(mode),
        followers: Followers { voters, synced, learners },
        port: port as u16,
        timeout_min: ms(2 * tick_ms),
        timeout_max: ms(max_ms),
        uptime: ms(uptime_ms),
    };

    let ExpectedClients { timeline, connections, received, sent, latencies, .. } = expected;
    let [least, most] = [latencies.iter().min(), latencies.iter().max()].map(|it| it.map_or(0, Duration::as_millis));
    let mean = latencies.iter().sum::<Duration>().as_secs_f64() * 1000.0 / latencies.len().max(1) as f64;
    let queued: usize = connections.values().map(|connection| connection.queue.len()).sum();
    let watches: usize = connections.values().map(|connection| connection.watches.paths().len()).sum();
    let ephemerals = timeline.tree().values().filter(|node| node.stat.owner != 0).count();
    let (alive, zxid, nodes) = (connections.len(), timeline.moments.len() - 1, timeline.tree().len() + 1);
    let (size, sessions) = (timeline.size_bytes(), timeline.session_count());

    let summary = format!(
        "Latency min/avg/max: {least}/{mean:.4}/{most}\nReceived: {received}\nSent: {sent}\nConnections: {alive}\n\
         Outstanding: {queued}\nZxid: {zxid:#x}\nMode: {mode_name}\nNode count: {nodes}\n"
    );
    let listing = String::from_iter(connections.values().map(|it| {
        let address = it.address.map_or("local".to_owned(), |address| address.to_string());
        format!(" /{address}[1](queued={},recved={},sent={})\n", it.queue.len(), it.received, it.sent)
    }));
    let mut measures = format!(
        "zk_server_state\t{mode_name}\nzk_avg_latency\t{mean:.4}\nzk_max_latency\t{most}\nzk_min_latency\t{least}\n\
         zk_packets_received\t{received}\nzk_packets_sent\t{sent}\nzk_num_alive_connections\t{alive}\n\
         zk_outstanding_requests\t{queued}\nzk_znode_count\t{nodes}\nzk_watch_count\t{watches}\n\
         zk_ephemerals_count\t{ephemerals}\nzk_approximate_data_size\t{size}\nzk_global_sessions\t{sessions}\n\
         zk_uptime\t{uptime_ms}\n"
    );
    if mode == Mode::Leader {
        measures +=
            &format!("zk_followers\t{voters}\nzk_synced_followers\t{synced}\nzk_learners\t{}\n", voters + learners);
    }
    let settings = format!(
        "clientPort={port}\ntickTime={tick_ms}\nmaxClientCnxns=0\nminSessionTimeout={}\nmaxSessionTimeout={max_ms}\n\
         serverId={id}\n",
        2 * tick_ms
    );
    let if_serving = |text: String| match is_serving {
        true => Some(text),
        false => Some("This ZooKeeper instance is not currently serving requests\n".to_owned()),
    };
    let answers = [
        ("ruok", Some("imok".to_owned())),
        ("isro", Some(if is_serving { "rw" } else { "null" }.to_owned())),
        ("envi", Some("Environment:\nhost.name=one\n".to_owned())),
        ("conf", if_serving(settings)),
        ("stat", if_serving(format!("Clients:\n{listing}\n{summary}"))),
        ("srvr", if_serving(summary)),
        ("mntr", if_serving(measures)),
        ("dump", None),
    ];
    let without_version =
        |text: String| text.split_inclusive('\n').filter(|line| !line.contains("-quorate-")).collect();
    answers.into_iter().try_for_each(|(word, expected)| {
        let answer = FourLetterWord::parse(word.as_bytes()).map(|word| word.answer(&facts, znodes, clients));
        same(word, answer.map(without_version), expected)
    })
}
