; The loops of src/loops.rs once more, for Flang to inline. That makes each body a direct call, which it can inline and
; vectorise in turn. Code that was compiled without this file calls the archive's copies.
;
; Flang reads only bitcode, and rustc's may be too new for it. After a change, run: llvm-as-22 < loops.ll > loops.bc
; There is no target triple, because Flang warns unless it is spelt exactly as its own.

target datalayout = "e-m:e-p270:32:32-p271:32:32-p272:64:64-i64:64-i128:128-f80:128-n8:16:32:64-S128"

declare { i64, i64 } @ferry_begin_distribute(i64) nounwind
declare { i64, i64 } @ferry_begin_distribute_do(i64) nounwind
declare { i64, i64 } @ferry_begin_do(i64) nounwind
declare void @ferry_end_do(ptr) nounwind

define internal void @run_4u({ i64, i64 } %share, ptr %body, ptr %captured) alwaysinline {
entry:
  %wide_start = extractvalue { i64, i64 } %share, 0
  %start = trunc i64 %wide_start to i32
  %wide_end = extractvalue { i64, i64 } %share, 1
  %end = trunc i64 %wide_end to i32
  %any = icmp ult i32 %start, %end
  br i1 %any, label %loop, label %done
loop:
  %iteration = phi i32 [ %start, %entry ], [ %next, %loop ]
  call void %body(i32 %iteration, ptr %captured)
  %next = add nuw i32 %iteration, 1
  %more = icmp ult i32 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}

define void @__kmpc_distribute_static_loop_4u(ptr %at, ptr %body, ptr %captured, i32 %trips, i32, i8) alwaysinline {
  %all = zext i32 %trips to i64
  %share = call { i64, i64 } @ferry_begin_distribute(i64 %all)
  call void @run_4u({ i64, i64 } %share, ptr %body, ptr %captured)
  ret void
}

define void @__kmpc_distribute_for_static_loop_4u(ptr %at, ptr %body, ptr %captured, i32 %trips, i32, i32, i32, i8) alwaysinline {
  %all = zext i32 %trips to i64
  %share = call { i64, i64 } @ferry_begin_distribute_do(i64 %all)
  call void @run_4u({ i64, i64 } %share, ptr %body, ptr %captured)
  ret void
}

define void @__kmpc_for_static_loop_4u(ptr %at, ptr %body, ptr %captured, i32 %trips, i32, i32, i8) alwaysinline {
  %all = zext i32 %trips to i64
  %share = call { i64, i64 } @ferry_begin_do(i64 %all)
  call void @run_4u({ i64, i64 } %share, ptr %body, ptr %captured)
  call void @ferry_end_do(ptr %at)
  ret void
}

define internal void @run_8u({ i64, i64 } %share, ptr %body, ptr %captured) alwaysinline {
entry:
  %start = extractvalue { i64, i64 } %share, 0
  %end = extractvalue { i64, i64 } %share, 1
  %any = icmp ult i64 %start, %end
  br i1 %any, label %loop, label %done
loop:
  %iteration = phi i64 [ %start, %entry ], [ %next, %loop ]
  call void %body(i64 %iteration, ptr %captured)
  %next = add nuw i64 %iteration, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %loop, label %done
done:
  ret void
}

define void @__kmpc_distribute_static_loop_8u(ptr %at, ptr %body, ptr %captured, i64 %trips, i64, i8) alwaysinline {
  %share = call { i64, i64 } @ferry_begin_distribute(i64 %trips)
  call void @run_8u({ i64, i64 } %share, ptr %body, ptr %captured)
  ret void
}

define void @__kmpc_distribute_for_static_loop_8u(ptr %at, ptr %body, ptr %captured, i64 %trips, i64, i64, i64, i8) alwaysinline {
  %share = call { i64, i64 } @ferry_begin_distribute_do(i64 %trips)
  call void @run_8u({ i64, i64 } %share, ptr %body, ptr %captured)
  ret void
}

define void @__kmpc_for_static_loop_8u(ptr %at, ptr %body, ptr %captured, i64 %trips, i64, i64, i8) alwaysinline {
  %share = call { i64, i64 } @ferry_begin_do(i64 %trips)
  call void @run_8u({ i64, i64 } %share, ptr %body, ptr %captured)
  call void @ferry_end_do(ptr %at)
  ret void
}
