BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
CREATE TABLE devices (
	id TEXT NOT NULL, 
	record TEXT NOT NULL, 
	revision BIGINT NOT NULL, 
	CONSTRAINT pk_devices PRIMARY KEY (id, revision)
);
INSERT INTO "devices" VALUES('nvidiah10080gbhbm3','{"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "sm_count": 132, "smem_bytes": 232448, "l2_bytes": 52428800, "tflops": 989.0, "bandwidth_gbs": 3352.0}',1);
CREATE TABLE misses (
	key_id TEXT NOT NULL, 
	device_id TEXT NOT NULL, 
	"key" TEXT NOT NULL, 
	requests BIGINT NOT NULL, 
	first_seen_at DOUBLE NOT NULL, 
	last_seen_at DOUBLE NOT NULL, 
	available_at DOUBLE NOT NULL, 
	attempts INTEGER NOT NULL, 
	lease_id TEXT, 
	worker TEXT, 
	error TEXT, 
	CONSTRAINT pk_misses PRIMARY KEY (key_id)
);
INSERT INTO "misses" VALUES('8a62f6c1ccefba5093bfdb3e','nvidiah10080gbhbm3','["NVIDIA H100 80GB HBM3", 128, 16, 2048, 1024, 8, "bf16", "silu", "native", "experts", "uniform", ""]',3,1000000000.0,1000000000.0,1000000060.0,1,NULL,'gpu-1','out of memory');
INSERT INTO "misses" VALUES('213a8085f99482da5d3adc34','nvidiah10080gbhbm3','["NVIDIA H100 80GB HBM3", 128, 16, 2048, 1024, 8, "bf16", "silu", "native", "experts", "uniform", "unordered"]',2,1000000000.0,1000000000.0,0.0,0,NULL,NULL,NULL);
INSERT INTO "misses" VALUES('b80f6230ccdbb01aa7440500','nvidiah10080gbhbm3','["NVIDIA H100 80GB HBM3", 8, 16, 2048, 1024, 1, "bf16", "silu", "native", "grouped_mm", "uniform", "gkn"]',1,1000000000.0,1000000000.0,0.0,0,NULL,NULL,NULL);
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
INSERT INTO "results" VALUES(1,'6d209ae978c0f1d4bab85440','9b37a982dad04e72384ff3b9',2,3,0,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',128,512,1024,2048,8,'bf16','silu','native','experts','uniform','','{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":3,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":0}','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}',900.0,NULL,NULL,NULL,1.0,1000000000.0,NULL,'first',NULL);
INSERT INTO "results" VALUES(2,'6d209ae978c0f1d4bab85440','ff3c25705716fe3fbb84708e',3,4,0,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',128,512,1024,2048,8,'bf16','silu','native','experts','uniform','','{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":4,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":0}','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}',800.0,NULL,NULL,NULL,1.0,1000000100.0,NULL,'second',NULL);
INSERT INTO "results" VALUES(3,'6d209ae978c0f1d4bab85440','755c13c310962df34405128e',4,5,1,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',128,512,1024,2048,8,'bf16','silu','native','experts','uniform','','{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":2,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":0}','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}',700.0,NULL,NULL,NULL,1.0,1000000200.0,NULL,'undone',NULL);
INSERT INTO "results" VALUES(4,'6d209ae978c0f1d4bab85440','ff3c25705716fe3fbb84708e',5,NULL,0,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',128,512,1024,2048,8,'bf16','silu','native','experts','uniform','','{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":4,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":0}','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}',800.0,NULL,NULL,NULL,1.0,1000000100.0,NULL,'second',NULL);
INSERT INTO "results" VALUES(5,'bb495f5a15bef2f03464bec3','96115dc78e00c09de121b3ed',6,NULL,0,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',128,512,1024,2048,8,'bf16','silu','native','experts','uniform','unordered','{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":3,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":1}','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}',750.0,NULL,NULL,NULL,1.0,1000000300.0,NULL,'unordered',NULL);
INSERT INTO "results" VALUES(6,'b9f6f6265c51e6b4d7fc5e46','e12b5a97bdfe4ca6e8300c75',7,NULL,0,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',8,512,1024,2048,1,'bf16','silu','native','grouped_mm','uniform','gkn','{"block_m":64,"block_n":128,"block_k":64,"stages":3,"warps":4,"tma":0,"swap":0,"persistent":0,"specialized":0,"overlap":0,"splits":1,"scatter":0}','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}',60.0,NULL,NULL,NULL,1.0,1000000400.0,NULL,'gemm',NULL);
INSERT INTO "results" VALUES(7,'3b4c1ee562ab4b15388710fd','6e9ea5b34989d83f22b44b11',8,NULL,0,'nvidiah10080gbhbm3','NVIDIA H100 80GB HBM3',128,8,1024,NULL,NULL,'int4_w4a16','silu','sglang','experts','uniform','triton_3_6_0','{"BLOCK_SIZE_M":16,"BLOCK_SIZE_N":64,"BLOCK_SIZE_K":64,"GROUP_SIZE_M":1}','imported','{"triton": null, "torch": null, "driver": null, "kernel_revision": null}',NULL,NULL,NULL,NULL,NULL,1000000000.0,NULL,NULL,NULL);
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
INSERT INTO "runs" VALUES('first','nvidiah10080gbhbm3','{"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "sm_count": 132, "smem_bytes": 232448, "l2_bytes": 52428800, "tflops": 989.0, "bandwidth_gbs": 3352.0}',128,8,2048,1024,'bf16','silu','native','uniform','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}','{"seed": 1}',1000000000.0,1000000050.0);
INSERT INTO "runs" VALUES('second','nvidiah10080gbhbm3','{"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "sm_count": 132, "smem_bytes": 232448, "l2_bytes": 52428800, "tflops": 989.0, "bandwidth_gbs": 3352.0}',128,8,2048,1024,'bf16','silu','native','uniform','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}','{"seed": 1}',1000000100.0,1000000150.0);
INSERT INTO "runs" VALUES('undone','nvidiah10080gbhbm3','{"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "sm_count": 132, "smem_bytes": 232448, "l2_bytes": 52428800, "tflops": 989.0, "bandwidth_gbs": 3352.0}',128,8,2048,1024,'bf16','silu','native','uniform','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}','{"seed": 1}',1000000200.0,1000000250.0);
INSERT INTO "runs" VALUES('unordered','nvidiah10080gbhbm3','{"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "sm_count": 132, "smem_bytes": 232448, "l2_bytes": 52428800, "tflops": 989.0, "bandwidth_gbs": 3352.0}',128,8,2048,1024,'bf16','silu','native','uniform','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}','{"seed": 1, "unordered": true}',1000000300.0,1000000350.0);
INSERT INTO "runs" VALUES('gemm','nvidiah10080gbhbm3','{"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "sm_count": 132, "smem_bytes": 232448, "l2_bytes": 52428800, "tflops": 989.0, "bandwidth_gbs": 3352.0}',8,1,2048,1024,'bf16','silu','native','uniform','measured','{"triton": "3.6.0", "torch": "2.11.0", "driver": "580.65", "kernel_revision": "98113eda0d58"}','{"seed": 1, "grouped_mm_layout": "gkn"}',1000000400.0,1000000450.0);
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
INSERT INTO "trials" VALUES('first',0,512,'{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":3,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":0}','ok','',900.0,NULL,0);
INSERT INTO "trials" VALUES('first',1,512,'{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":3,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":0}','timeout','30 s',NULL,NULL,0);
INSERT INTO "trials" VALUES('second',0,512,'{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":4,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":0}','ok','',800.0,NULL,0);
INSERT INTO "trials" VALUES('second',1,512,'{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":4,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":0}','timeout','30 s',NULL,NULL,0);
INSERT INTO "trials" VALUES('undone',0,512,'{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":2,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":0}','ok','',700.0,NULL,0);
INSERT INTO "trials" VALUES('undone',1,512,'{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":2,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":0}','timeout','30 s',NULL,NULL,0);
INSERT INTO "trials" VALUES('unordered',0,512,'{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":3,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":1}','ok','',750.0,NULL,0);
INSERT INTO "trials" VALUES('unordered',1,512,'{"sched_block":128,"sched_threads":256,"sched_inline":0,"sched_pin":0,"sched_quantize":0,"up_block_m":64,"up_block_n":128,"up_block_k":64,"up_stages":3,"up_warps":4,"up_tma":0,"up_swap":0,"up_persistent":0,"up_specialized":0,"up_overlap":0,"up_splits":1,"up_scatter":0,"down_block_m":64,"down_block_n":128,"down_block_k":64,"down_stages":3,"down_warps":4,"down_tma":0,"down_swap":0,"down_persistent":0,"down_specialized":0,"down_overlap":0,"down_splits":1,"down_scatter":1}','timeout','30 s',NULL,NULL,0);
INSERT INTO "trials" VALUES('gemm',0,512,'{"block_m":64,"block_n":128,"block_k":64,"stages":3,"warps":4,"tma":0,"swap":0,"persistent":0,"specialized":0,"overlap":0,"splits":1,"scatter":0}','ok','',60.0,NULL,0);
INSERT INTO "trials" VALUES('gemm',1,512,'{"block_m":64,"block_n":128,"block_k":64,"stages":3,"warps":4,"tma":0,"swap":0,"persistent":0,"specialized":0,"overlap":0,"splits":1,"scatter":0}','timeout','30 s',NULL,NULL,0);
CREATE INDEX ix_results_key_id ON results (key_id);
CREATE INDEX ix_results_revision ON results (revision);
CREATE INDEX ix_results_layer ON results (device_id, experts, ffn);
CREATE UNIQUE INDEX uq_results_best ON results (key_id) WHERE until IS NULL;
COMMIT;
