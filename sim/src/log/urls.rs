//! Writes URLs from drawn parts, and checks that they are read as those parts, or refused if they have a flaw.

use quorate_log::membership::changes::checked_urls;
use quorate_log::url::{Endpoint, Location, Url};

use crate::check::expect::{ensure, same};
use crate::dice::Dice;

const PEER_URLS_MAX: usize = 16;
const URL_BYTES_MAX: usize = 512;

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    (0..30).try_for_each(|_| check_url(dice).and(check_peer_urls(dice)))
}

fn check_url(dice: &mut Dice) -> Result<(), String> {
    let (tls, port, is_tcp) = (dice.percent(50), dice.roll() as u16, dice.percent(70));
    let name = dice.pick(&["db", "db.example", "10.0.0.1", "0.0.0.0", "::", "fd00::1"]);
    let host = if name.contains(':') { format!("[{name}]") } else { name.to_owned() };
    let (address, certified, location) = if is_tcp {
        (format!("{host}:{port}"), name, Location::Tcp { host: host.clone(), port })
    } else {
        let (path, certified) = dice.pick(&[("db:", "db"), ("/run/db:", "localhost"), ("db", "localhost")]);
        (format!("{path}{port}"), certified, Location::Unix(format!("{path}{port}")))
    };
    let scheme = [["unix", "unixs"], ["http", "https"]][usize::from(is_tcp)][usize::from(tls)];
    let (url, space) = (Url { tls, location }, dice.pick(&["", " "]));
    let spelled = if dice.percent(30) { scheme.to_uppercase() } else { scheme.to_owned() };
    let text = format!("{space}{spelled}://{address}{}{space}", dice.pick(&["", "/"]));
    same(&text, text.parse(), Ok(url.clone()))?;
    same(&text, (url.to_string(), url.host_name()), (format!("{scheme}://{address}"), certified))?;
    let is_wildcard = is_tcp && name.parse().is_ok_and(|ip: std::net::IpAddr| ip.is_unspecified());
    let reachable = if is_wildcard { format!("localhost:{port}") } else { address.clone() };
    same(("where to connect", &text), url.reachable().to_string(), format!("{scheme}://{reachable}"))?;

    let (wants_tls, is_bare) = (dice.percent(50), is_tcp && dice.percent(50));
    let endpoint = if is_bare { &address } else { &text }.parse::<Endpoint>().map_err(|bad| bad.to_string())?;
    let expected = if is_bare { Some(Url { tls: wants_tls, ..url }) } else { (tls || !wants_tls).then_some(url) };
    same(("an endpoint", &text, is_bare, wants_tls), endpoint.url(wants_tls).ok(), expected)?;

    let flawed = match dice.below(7) {
        0 => address,
        1 => format!("ftp://{address}"),
        2 => format!("{scheme}://"),
        3 => format!("http://{host}"),
        4 => format!("http://:{port}"),
        5 => format!("http://user@{host}:{port}"),
        _ => format!("http://{host}:{port}/v3"),
    };
    ensure(flawed.parse::<Url>().is_err(), format_args!("{flawed} passes for a URL"))
}

fn check_peer_urls(dice: &mut Dice) -> Result<(), String> {
    let count = dice.pick(&[0, 1, 2, PEER_URLS_MAX, PEER_URLS_MAX + 1]);
    let length = dice.pick(&[20, 20, URL_BYTES_MAX, URL_BYTES_MAX + 1]);
    let mark = if dice.percent(15) { '\u{7}' } else { '-' };
    let urls = Vec::from_iter((0..count).map(|at| format!("unix://{at:02}{mark}{}", "x".repeat(length - 10))));
    let mut given = [&urls[..], &urls[..count.min(dice.below(2))]].concat();
    dice.shuffle(&mut given);
    let is_valid = (1..=PEER_URLS_MAX).contains(&count) && length <= URL_BYTES_MAX && mark == '-';
    same("a member's peer URLs", checked_urls(&given), is_valid.then_some(urls))
}
