; The thread pool's native half. A launch has a ticket for each of its tasks. Their numbers only
; ever grow, and whoever claims a ticket runs one task. The leader publishes a launch by raising
; the limit, and moves on when all its tickets are done, so it never waits for a helper that has
; claimed nothing.
;
; The tasks are cut into equal ranges, and a thread takes from its home range while that lasts. So
; it gets the same rows in one launch after another, and finds them in its own cache.
;
; The shared state is a row of cache lines:
;   byte   0  next ticket      byte 128  tickets done
;   byte  64  limit            byte  72  the launch      byte  80  the number of ranges
;   from byte 192 on, a line for each range, with the number of tasks taken from it
; A launch is three words: its task function, its buffers, and its number of tasks.
; pool_x86.ll or pool_arm.ll supplies @relax, @flush_denormals and @restore_denormals.

define internal void @run_task(ptr %launch, i64 %task, ptr %scratch) nounwind {
  %function = load ptr, ptr %launch
  %buffers.at = getelementptr i8, ptr %launch, i64 8
  %buffers = load ptr, ptr %buffers.at
  call void %function(ptr %buffers, i64 %task, ptr %scratch)
  ret void
}

; Finds a task for the holder of a ticket. There is one, since there are as many tasks as tickets.
define internal i64 @take(ptr %state, ptr %launch, i64 %home) nounwind {
entry:
  %ranges.at = getelementptr i8, ptr %state, i64 80
  %ranges = load i64, ptr %ranges.at
  %tasks.at = getelementptr i8, ptr %launch, i64 16
  %tasks = load i64, ptr %tasks.at
  br label %try
try:
  %turn = phi i64 [%home, %entry], [%after, %try]
  %range = urem i64 %turn, %ranges
  %after = add i64 %range, 1
  %start.scaled = mul i64 %tasks, %range
  %end.scaled = mul i64 %tasks, %after
  %start = udiv i64 %start.scaled, %ranges
  %end = udiv i64 %end.scaled, %ranges
  %taken.at = getelementptr [64 x i8], ptr %state, i64 %range, i64 192
  %taken = atomicrmw add ptr %taken.at, i64 1 monotonic
  %task = add i64 %start, %taken
  %found = icmp ult i64 %task, %end
  br i1 %found, label %finish, label %try
finish:
  ret i64 %task
}

; Runs tasks until none is left to claim. Returns whether it ran any.
define internal i1 @work(ptr %state, i64 %home, ptr %scratch) nounwind {
entry:
  %limit.at = getelementptr i8, ptr %state, i64 64
  %launch.at = getelementptr i8, ptr %state, i64 72
  %done.at = getelementptr i8, ptr %state, i64 128
  br label %look
look:
  %any = phi i1 [false, %entry], [%any, %claim], [true, %run]
  %ticket = load atomic i64, ptr %state monotonic, align 8
  %limit = load atomic i64, ptr %limit.at acquire, align 8
  %open = icmp slt i64 %ticket, %limit
  br i1 %open, label %claim, label %finish
claim:
  %next = add i64 %ticket, 1
  %exchange = cmpxchg ptr %state, i64 %ticket, i64 %next acq_rel monotonic
  %mine = extractvalue {i64, i1} %exchange, 1
  br i1 %mine, label %run, label %look
run:
  %launch = load ptr, ptr %launch.at
  %task = call i64 @take(ptr %state, ptr %launch, i64 %home)
  call void @run_task(ptr %launch, i64 %task, ptr %scratch)
  %before = atomicrmw add ptr %done.at, i64 1 release
  br label %look
finish:
  ret i1 %any
}

; Spins at first. After that it offers the core to others, in case threads outnumber cores.
define internal void @wait(i64 %turns, ptr %yield) nounwind {
  %early = icmp slt i64 %turns, 200
  br i1 %early, label %spin, label %offer
spin:
  call void @relax()
  ret void
offer:
  %ignored = call i32 %yield()
  ret void
}

define void @lead(ptr %state, i64 %ranges, ptr %launches, i64 %count, ptr %scratch, ptr %yield) nounwind {
entry:
  %limit.at = getelementptr i8, ptr %state, i64 64
  %launch.at = getelementptr i8, ptr %state, i64 72
  %ranges.at = getelementptr i8, ptr %state, i64 80
  %done.at = getelementptr i8, ptr %state, i64 128
  store i64 %ranges, ptr %ranges.at
  %mode = call i64 @flush_denormals()
  br label %each
each:
  %number = phi i64 [0, %entry], [%following, %advance]
  %launch = getelementptr [3 x i64], ptr %launches, i64 %number
  %tasks.at = getelementptr i8, ptr %launch, i64 16
  %tasks = load i64, ptr %tasks.at
  %single = icmp eq i64 %tasks, 1
  br i1 %single, label %alone, label %refill
alone:
  call void @run_task(ptr %launch, i64 0, ptr %scratch)
  br label %advance
refill:
  %range = phi i64 [0, %each], [%after, %refill]
  %taken.at = getelementptr [64 x i8], ptr %state, i64 %range, i64 192
  store atomic i64 0, ptr %taken.at monotonic, align 8
  %after = add i64 %range, 1
  %refilled = icmp eq i64 %after, %ranges
  br i1 %refilled, label %share, label %refill
share:
  %first = load atomic i64, ptr %limit.at monotonic, align 8
  %limit = add i64 %first, %tasks
  store ptr %launch, ptr %launch.at
  store atomic i64 %limit, ptr %limit.at release, align 8
  %any = call i1 @work(ptr %state, i64 0, ptr %scratch)
  br label %check
check:
  %turns = phi i64 [0, %share], [%more, %linger]
  %done = load atomic i64, ptr %done.at acquire, align 8
  %finished = icmp eq i64 %done, %limit
  br i1 %finished, label %advance, label %linger
linger:
  call void @wait(i64 %turns, ptr %yield)
  %more = add i64 %turns, 1
  br label %check
advance:
  %following = add i64 %number, 1
  %last = icmp eq i64 %following, %count
  br i1 %last, label %finish, label %each
finish:
  call void @restore_denormals(i64 %mode)
  ret void
}

; Helps with whatever is published. Returns after `patience` turns without work.
define void @help(ptr %state, i64 %home, i64 %patience, ptr %scratch, ptr %yield) nounwind {
entry:
  %mode = call i64 @flush_denormals()
  br label %try
try:
  %turns = phi i64 [0, %entry], [0, %try], [%more, %linger]
  %any = call i1 @work(ptr %state, i64 %home, ptr %scratch)
  br i1 %any, label %try, label %linger
linger:
  call void @wait(i64 %turns, ptr %yield)
  %more = add i64 %turns, 1
  %patient = icmp slt i64 %more, %patience
  br i1 %patient, label %try, label %finish
finish:
  call void @restore_denormals(i64 %mode)
  ret void
}
