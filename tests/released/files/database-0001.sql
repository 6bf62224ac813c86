BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0001');
CREATE TABLE devices (
	id TEXT NOT NULL,
	record TEXT NOT NULL,
	revision BIGINT NOT NULL,
	CONSTRAINT pk_devices PRIMARY KEY (id, revision)
);
INSERT INTO "devices" VALUES('nvidiah10080gbhbm3','{"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "sm_count": 132, "smem_bytes": 232448, "l2_bytes": 52428800, "tflops": 989.0, "bandwidth_gbs": 3352.0}',1);
CREATE TABLE results (
	id INTEGER NOT NULL,
	key_id TEXT NOT NULL,
	digest TEXT NOT NULL,
	revision BIGINT NOT NULL,
	until BIGINT,
	rolled_back BOOLEAN NOT NULL,
	device_id TEXT NOT NULL,
	device TEXT NOT NULL,
	experts INTEGER NOT NULL,
	tokens INTEGER NOT NULL,
	ffn INTEGER NOT NULL,
	hidden INTEGER,
	top_k INTEGER,
	dtype TEXT NOT NULL,
	activation TEXT NOT NULL,
	target TEXT NOT NULL,
	op TEXT NOT NULL,
	routing TEXT NOT NULL,
	variant TEXT NOT NULL,
	config TEXT NOT NULL,
	origin TEXT NOT NULL,
	toolchain TEXT NOT NULL,
	latency_us DOUBLE,
	incumbent_us DOUBLE,
	default_us DOUBLE,
	floor_us DOUBLE,
	noise_us DOUBLE,
	created_at DOUBLE NOT NULL,
	incumbent TEXT,
	run_id TEXT,
	source TEXT,
	CONSTRAINT pk_results PRIMARY KEY (id)
);
INSERT INTO "results" VALUES(1,'d4bc7de966b1f7bc0b339c3b','e9d966fe631f55a2cfc34c28',2,2,0,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',128,512,1024,2048,8,'bf16','silu','vllm','experts','uniform','','{"BLOCK_SIZE_M":16,"BLOCK_SIZE_N":64,"BLOCK_SIZE_K":64,"GROUP_SIZE_M":1,"num_warps":4,"num_stages":3}','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "0123456789ab"}',100.0,NULL,NULL,NULL,1.0,1000000000.0,NULL,NULL,NULL);
INSERT INTO "results" VALUES(2,'71d491418fb481e749505b77','b98e46665dde1001e3d0b8e2',2,NULL,0,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',128,8,1024,NULL,NULL,'bf16','silu','vllm','experts','uniform','','{"BLOCK_SIZE_M":64,"BLOCK_SIZE_N":64,"BLOCK_SIZE_K":64,"GROUP_SIZE_M":1,"num_warps":4,"num_stages":3}','imported','{"triton": null, "torch": null, "driver": null, "kernel_revision": null}',NULL,NULL,NULL,NULL,NULL,1000000000.0,NULL,NULL,'{"tokens": [8]}');
INSERT INTO "results" VALUES(3,'6d209ae978c0f1d4bab85440','c9166f0e652760757946159f',2,NULL,0,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',128,512,1024,2048,8,'bf16','silu','native','experts','uniform','','{"sched_block":128,"sched_threads":256,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":3,"up_warps":4,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4}','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "0123456789ab"}',100.0,NULL,NULL,NULL,1.0,1000000000.0,NULL,NULL,NULL);
INSERT INTO "results" VALUES(4,'d4bc7de966b1f7bc0b339c3b','6842aeb10a6bd94d63258a51',2,NULL,0,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',128,512,1024,2048,8,'bf16','silu','vllm','experts','uniform','','{"BLOCK_SIZE_M":32,"BLOCK_SIZE_N":64,"BLOCK_SIZE_K":64,"GROUP_SIZE_M":1,"num_warps":4,"num_stages":3}','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "0123456789ab"}',90.0,100.0,NULL,NULL,1.0,1000000000.0,'{"BLOCK_SIZE_M":16,"BLOCK_SIZE_N":64,"BLOCK_SIZE_K":64,"GROUP_SIZE_M":1,"num_warps":4,"num_stages":3}','run-1',NULL);
CREATE TABLE runs (
	id TEXT NOT NULL,
	device_id TEXT NOT NULL,
	device TEXT NOT NULL,
	experts INTEGER NOT NULL,
	top_k INTEGER NOT NULL,
	hidden INTEGER NOT NULL,
	ffn INTEGER NOT NULL,
	dtype TEXT NOT NULL,
	activation TEXT NOT NULL,
	target TEXT NOT NULL,
	routing TEXT NOT NULL,
	origin TEXT NOT NULL,
	toolchain TEXT NOT NULL,
	settings TEXT NOT NULL,
	started_at DOUBLE NOT NULL,
	finished_at DOUBLE,
	CONSTRAINT pk_runs PRIMARY KEY (id)
);
INSERT INTO "runs" VALUES('run-1','nvidiah10080gbhbm3','{"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "sm_count": 132, "smem_bytes": 232448, "l2_bytes": 52428800, "tflops": 989.0, "bandwidth_gbs": 3352.0}',128,8,2048,1024,'bf16','silu','vllm','uniform','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "0123456789ab"}','{"seed": 1}',1000000000.0,NULL);
CREATE TABLE trials (
	run_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	tokens INTEGER NOT NULL,
	config TEXT NOT NULL,
	status TEXT NOT NULL,
	detail TEXT NOT NULL,
	latency_us DOUBLE,
	noise_us DOUBLE,
	final BOOLEAN NOT NULL,
	CONSTRAINT pk_trials PRIMARY KEY (run_id, number),
	CONSTRAINT fk_trials_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "trials" VALUES('run-1',0,512,'{"BLOCK_SIZE_M":16,"BLOCK_SIZE_N":64,"BLOCK_SIZE_K":64,"GROUP_SIZE_M":1,"num_warps":4,"num_stages":3}','ok','',100.0,NULL,0);
CREATE INDEX ix_results_key_id ON results (key_id);
CREATE INDEX ix_results_revision ON results (revision);
CREATE INDEX ix_results_layer ON results (device_id, experts, ffn);
CREATE UNIQUE INDEX uq_results_best ON results (key_id) WHERE until IS NULL;
COMMIT;
