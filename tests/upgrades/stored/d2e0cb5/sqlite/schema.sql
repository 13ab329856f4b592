CREATE TABLE effects (
	what VARCHAR(255) NOT NULL
);

CREATE TABLE webhooks_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT webhooks_version_pkc PRIMARY KEY (version_num)
);

CREATE TABLE webhooks_events (
	seq INTEGER NOT NULL, 
	event_key BLOB NOT NULL, 
	source VARCHAR(100) NOT NULL, 
	tenant VARCHAR(2550), 
	event_id TEXT NOT NULL, 
	type VARCHAR(2550) NOT NULL, 
	state VARCHAR(16) NOT NULL, 
	digest BLOB NOT NULL, 
	version INTEGER NOT NULL, 
	attempts INTEGER NOT NULL, 
	occurred_at BIGINT, 
	received_at BIGINT NOT NULL, 
	started_at BIGINT, 
	due_at BIGINT, 
	defect TEXT, 
	handlers TEXT NOT NULL, 
	replays TEXT NOT NULL, 
	content BLOB, 
	PRIMARY KEY (seq), 
	CONSTRAINT webhooks_events_identity UNIQUE (event_key)
);

CREATE INDEX webhooks_events_by_time ON webhooks_events (source, received_at);

CREATE INDEX webhooks_events_by_state ON webhooks_events (source, state, received_at);

CREATE INDEX webhooks_events_by_type ON webhooks_events (source, type, received_at);

CREATE INDEX webhooks_events_by_tenant ON webhooks_events (source, tenant, received_at) WHERE tenant IS NOT NULL;

CREATE INDEX webhooks_events_by_due ON webhooks_events (source, due_at) WHERE state = 'failed';

CREATE TABLE webhooks_pieces (
	event_key BLOB NOT NULL, 
	position INTEGER NOT NULL, 
	content BLOB NOT NULL, 
	PRIMARY KEY (event_key, position)
);

CREATE TABLE webhooks_failures (
	event_key BLOB NOT NULL, 
	handler VARCHAR(2550) NOT NULL, 
	error TEXT NOT NULL, 
	cause VARCHAR(2550) NOT NULL, 
	failed_at BIGINT NOT NULL, 
	traceback TEXT NOT NULL, 
	PRIMARY KEY (event_key, handler)
);

CREATE TABLE webhooks_keys (
	digest BLOB NOT NULL, 
	kind VARCHAR(16) NOT NULL, 
	fingerprint BLOB, 
	expires_at BIGINT NOT NULL, 
	result BLOB, 
	PRIMARY KEY (digest)
);

CREATE INDEX webhooks_keys_by_expiry ON webhooks_keys (expires_at);

CREATE TABLE webhooks_horizons (
	source VARCHAR(100) NOT NULL, 
	received_at BIGINT NOT NULL, 
	PRIMARY KEY (source)
);
