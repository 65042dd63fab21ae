//! etcd and Quorate accept each other's JWTs, with keys in the formats that openssl writes.

use quorate_state::methods::RANGE;
use tempfile::TempDir;

use crate::peer;
use crate::support::cluster::Member;
use crate::support::logins::{CHEAP_HASHES, enable_auth, token_of};
use crate::support::process::{command, output_of};
use crate::support::requests::key;

#[tokio::test]
async fn a_token_signed_by_one_is_good_on_the_other() {
    let folder = TempDir::new().unwrap();
    let openssl =
        async |words: &str| output_of(command("openssl").current_dir(folder.path()).args(words.split(' '))).await;
    for (method, generate, with_certificate) in [
        ("RS256", "genrsa -traditional -out key 2048", true),
        ("PS384", "genpkey -algorithm RSA -out key", false),
        ("ES256", "ecparam -genkey -noout -name prime256v1 -out key", true),
        ("ES384", "ecparam -genkey -noout -name secp384r1 -out key", false),
        ("HS512", "rand -out key 64", false),
    ] {
        openssl(generate).await;
        let mut flag = format!("--auth-token=jwt,sign-method={method},ttl=1h,priv-key={}/key", folder.path().display());
        if with_certificate {
            openssl("req -x509 -key key -subj /CN=tokens -out certificate").await;
            flag += &format!(",pub-key={}/certificate", folder.path().display());
        }
        let mut members = [(); 2].map(|()| Member::sole(&[CHEAP_HASHES, &flag]));
        members[0].program = peer("etcd");
        members.iter_mut().for_each(|member| _ = member.start());
        let clients = [members[0].client().await, members[1].client().await];
        for client in &clients {
            enable_auth(client).await;
        }
        for (signer, checker) in [(0, 1), (1, 0)] {
            let root = clients[checker].clone().with_token(&token_of(&clients[signer], "root").await).unwrap();
            assert!(root.call(RANGE, key("k")).await.is_ok(), "{method}, signed by {:?}", members[signer].program);
        }
    }
}
