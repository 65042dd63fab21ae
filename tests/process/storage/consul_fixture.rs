//! What the fixtures from format 2 on hold of Consul's API.

use quorate_state::methods::{CONSUL_ADD_TOKEN, CONSUL_CALL};
use quorate_state::proto::consul::{HttpRequest, HttpResponse, Token};
use serde_json::{Value, json};

use crate::support::connection::Connection;

/// Makes a request with `token`, or with the rights of the connection if that is empty.
async fn call(client: &Connection, token: &str, line: &str, body: &str) -> HttpResponse {
    let (method, url) = line.split_once(' ').unwrap();
    let (path, query) = url.split_once('?').unwrap_or((url, ""));
    let [method, path, query, token] = [method, path, query, token].map(str::to_owned);
    let request = HttpRequest {
        method,
        path,
        query,
        body: body.to_owned().into(),
        as_caller: token.is_empty(),
        token,
        agent: None,
    };
    client.call(CONSUL_CALL, request).await.unwrap()
}

async fn ok(root: &Connection, line: &str, body: &str) -> Value {
    let response = call(root, "", line, body).await;
    assert_eq!(response.status, 200, "{line}: {:?}", response.body);
    serde_json::from_slice(&response.body).unwrap()
}

/// Writes one layer, which is also the name of a user. Returns a token of that user.
pub async fn fill(root: &Connection, layer: &str) -> String {
    let service = json!({ "Service": layer, "Port": 80, "Tags": ["a b"], "Meta": { "k": "v" } });
    let check = json!({ "CheckID": "up", "ServiceID": layer, "Status": "warning", "Output": "slow" });
    let node = json!({ "Node": layer, "Address": "10.0.0.1", "Service": service, "Check": check });
    ok(root, "PUT /v1/catalog/register", &node.to_string()).await;
    let session = json!({ "Node": layer, "Checks": ["up"], "TTL": "24h" }).to_string();
    let session = ok(root, "PUT /v1/session/create", &session).await;
    ok(root, &format!("PUT /v1/kv/{layer}/held?flags=7&acquire={}", session["ID"].as_str().unwrap()), "v").await;
    ok(root, &format!("PUT /v1/kv/{layer}/deleted"), "").await;
    ok(root, &format!("DELETE /v1/kv/{layer}/deleted"), "").await;
    root.call(CONSUL_ADD_TOKEN, Token { user: layer.to_owned(), ..Token::default() }).await.unwrap().secret
}

pub async fn assert_whole(root: &Connection, layer: &str, token: &str) {
    let list = format!("GET /v1/kv/{layer}/?recurse");
    let keys = ok(root, &list, "").await;
    let [key] = &keys.as_array().unwrap()[..] else { panic!("{keys}") };
    assert_eq!([&key["Value"], &key["Flags"], &key["LockIndex"]], [&json!("dg=="), &json!(7), &json!(1)]);
    assert!(call(root, "", &list, "").await.index >= key["ModifyIndex"].as_u64().unwrap() + 2, "the deletion counts");
    let session = ok(root, &format!("PUT /v1/session/renew/{}", key["Session"].as_str().unwrap()), "").await;
    assert_eq!([&session[0]["TTL"], &session[0]["Node"]], ["24h", layer]);
    let health = &ok(root, &format!("GET /v1/health/service/{layer}"), "").await[0];
    let (service, check) = (&health["Service"], &health["Checks"][0]);
    assert_eq!(
        [&service["Tags"][0], &service["Meta"]["k"], &check["Status"], &check["Output"]],
        ["a b", "v", "warning", "slow"]
    );
    let nodes = async |token| call(root, token, "GET /v1/catalog/nodes", "").await.status;
    assert_eq!([nodes(token).await, nodes("other").await], [200, 403]);
}
