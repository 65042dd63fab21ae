//! Checks which servers a client learns from member lists, and in what order it tries them.

use quorate_log::url::Url;
use quorate_state::cluster::known_servers::KnownServers;
use quorate_state::proto::etcd::{Member, MemberListResponse, ResponseHeader};

use crate::check::expect::require;
use crate::dice::Dice;

const REMOTE: [&str; 4] = ["http://a:1", "http://10.0.0.1:1", "https://a:1", "https://b:1"];
const LOCAL: [&str; 3] = ["http://localhost:1", "https://127.0.0.1:1", "unix://run/socket"];

fn draw_url(dice: &mut Dice) -> Url {
    dice.pick(&[&REMOTE[..], &LOCAL].concat()).parse().expect("it is a URL")
}

pub fn check(dice: &mut Dice) -> Result<(), String> {
    let mut given = vec![draw_url(dice), draw_url(dice)];
    given.dedup();
    let is_local = |url: &Url| LOCAL.contains(&&url.to_string()[..]);
    // A client never changes its use of TLS, and never takes another machine's localhost for its own.
    let is_safe = |url: &Url| given.iter().any(|own| own.tls == url.tls && is_local(own) >= is_local(url));
    let mut servers = KnownServers::new(given.clone()).ok_or("a client refuses the servers that it is given")?;
    let (mut order, mut known_cluster) = (given.clone(), None);
    for _ in 0..20 {
        let failed = dice.pick(&order);
        servers.handle_failure(&failed);
        let moves = usize::from(failed == order[0]);
        order.rotate_left(moves);

        // Proxies have no cluster id, and one with a namespace has no member id.
        let (server, cluster_id, member_id) =
            (dice.pick(&order), dice.pick(&[7, 7, 7, 8, 0]), dice.pick(&[0, 1, 1, 2]));
        let (mut members, mut learnt) = (Vec::new(), Vec::new());
        for id in 1..4 {
            let (url, is_learner) = (draw_url(dice), dice.percent(20));
            let is_bare = url.tls == server.tls && url.to_string().starts_with("http") && dice.percent(30);
            let text = if is_bare { url.location.to_string() } else { url.to_string() };
            members.push(Member { id, is_learner, client_ur_ls: vec!["?".to_owned(), text], ..Member::default() });
            learnt.extend((!is_learner && is_safe(&url)).then_some(url));
        }
        let header = Some(ResponseHeader { cluster_id, member_id, ..ResponseHeader::default() });
        let list = MemberListResponse { header, members };
        let is_believed = given.contains(&server) || known_cluster == Some(cluster_id);
        require!(servers.handle_members(&server, &list) == is_believed, "{server} is misjudged by {list:?}");
        known_cluster = is_believed.then_some(cluster_id).or(known_cluster);
        if is_believed && member_id != 0 && (cluster_id != 0 || learnt.contains(&server)) {
            order
                .retain(|url| [&given[..], &learnt, std::slice::from_ref(&server)].iter().any(|all| all.contains(url)));
            learnt.into_iter().for_each(|url| order.extend((!order.contains(&url)).then_some(url)));
        }
        require!(servers.order() == order, "after {list:?}, a client tries {:?} and not {order:?}", servers.order());
    }
    Ok(())
}
