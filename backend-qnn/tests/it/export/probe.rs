#![allow(warnings)]
use super::*; use super::net::*; use super::decoder::*;
use ptero_exir::*; use super::lower;
use ptero_backend_qnn::export::*;
fn var(n:&str,d:&str)->String{std::env::var(n).unwrap_or(d.into())}
fn stats(a:&[f32],b:&[f32])->String{let n=a.len() as f32; let d:Vec<f32>=a.iter().zip(b).map(|(a,b)|a-b).collect();
 format!("max {:8.3} bias {:8.3} rms {:8.3}",d.iter().fold(0f32,|m,x|m.max(x.abs())),d.iter().sum::<f32>()/n,(d.iter().map(|x|x*x).sum::<f32>()/n).sqrt())}
fn try_case(c:&Case,o:Options)->String{ match lower(std::slice::from_ref(&c.graph),&compiler(o)){ Err(e)=>format!("ERR {}",e.to_string().replace('\n'," ").chars().take(900).collect::<String>()), Ok(f)=>stats(&c.run(&f,&emulator())[0],&c.exact()[0])}}
fn each_node(c:&Case,socs:&[&str]){
 let mut vals:Vec<Tensor>=vec![]; let mut ins=c.inputs.iter();
 for (id,n) in c.graph.nodes(){ let v=if n.op==Op::Input{ins.next().unwrap().clone()}else{evaluate(n,&n.inputs.iter().map(|i|&vals[i.index()]).collect::<Vec<_>>()).unwrap()}; vals.push(v);
  if matches!(n.op,Op::Input|Op::Constant(_))||n.op.moves_data(){continue}
  let mut b=Builder::new("forward"); let mut inputs=vec![];
  let ops:Vec<_>=n.inputs.iter().map(|i|{let m=&c.graph[*i]; if m.constant().is_some(){b.copy(m,&[]).unwrap()}else{inputs.push(vals[i.index()].clone()); b.input(&m.name,m.ty.element,&m.ty.shape).unwrap()}}).collect();
  let y=b.copy(n,&ops).unwrap(); let one=Case{graph:b.finish(&[y]).unwrap(),inputs};
  println!("{:12}{:18}{}",n.name,format!("{:?}",n.ty.shape),socs.iter().map(|s|try_case(&one,options(s))).collect::<Vec<_>>().join(" | "));
 }}
fn fmt(s:&str)->Option<WeightFormat>{let n:usize=s[1..].parse().unwrap(); match &s[..1]{"c"=>Some(WeightFormat::PerChannel{bits:n as u8}),"b"=>Some(WeightFormat::Block{size:n}),_=>None}}
fn smol()->Decoder{ let n=|k,d|var(k,d).parse::<usize>().unwrap(); Decoder{layers:n("L","1"),heads:n("H","9"),kv_heads:n("KV","3"),head_size:n("D","64"),hidden:n("FF","1536"),vocabulary:n("V","1024"),context:n("CL","256"),weights:fmt(&var("W","c8")),cache:if var("C","8")=="8"{As::SymmetricU8}else{As::SymmetricU16}}}
fn opts(s:&str,f:&str)->Options{let mut o=options(s); if f.contains('s'){o.heads=Heads::Split} if f.contains('g'){o.heads=Heads::Grouped} o.masked_softmax=f.contains('m'); o.dlbc=f.contains('d'); o.dlbc_weights=f.contains('w'); for l in 1..4{if f.contains(&l.to_string()){o.optimization_level=l}} o}
#[test] #[ignore] fn probe(){
 ptero_backend_qnn::diagnostics::set_verbose(var("VERB","")!="");
 let socs=var("SOCS","SA8295,SM8550,SM8650,SM8750"); let socs:Vec<_>=socs.split(',').collect();
 let mode=var("MODE","");
 if mode=="ops" { ops(&socs); return }
 for t in var("T","32").split(','){ let c=smol().build("forward",t.parse().unwrap()); 
  match &*mode{ "nodes"=>each_node(&c,&socs),
  "whole"=>for s in &socs{for f in var("F","g").split(','){println!("T={t} {s} {f}: {}",try_case(&c,opts(s,f)))}},
  "ddr"=>for s in &socs{for f in var("F","g").split(','){let d=tempfile::tempdir().unwrap(); let k=compiler(opts(s,f)); let t0=cpu(); let r=k.compile(std::slice::from_ref(&c.graph),d.path()); println!("T={t} {s} {f:4}: cpu {:.2} {}",cpu()-t0, match r{Ok(r)=>{let m=&r.methods[0]; format!("blob {} sf {} read {:?} write {:?} spill {:?} fill {:?}",r.blob_bytes,r.spill_fill_bytes,m.ddr_read_bytes,m.ddr_write_bytes,m.spill_bytes,m.fill_bytes)},Err(e)=>e.to_string()})}},
  _=>{}}}
}
fn cpu()->f64{let s=std::fs::read_to_string("/proc/self/stat").unwrap(); s.split(' ').skip(13).take(2).map(|x|x.parse::<f64>().unwrap()).sum::<f64>()/100.}
fn ops(socs:&[&str]){
 let only=var("ONLY","");
 let go=|name:String,f:&dyn Fn(&mut Net)->NodeId|{ if !name.contains(&only){return} let mut n=Net::new("forward"); let y=f(&mut n); let c=n.finish(&[y]); println!("{name:26}{}",socs.iter().map(|s|try_case(&c,options(s))).collect::<Vec<_>>().join(" | "));
  if let Ok(d)=std::env::var("DUMP"){ let w=|n:&str,v:&[f32]|std::fs::write(format!("{d}/{}.{n}",name.replace(' ',"_")),bytemuck::cast_slice::<f32,u8>(v)).unwrap(); w("emu",&c.on_emulator(options(socs[0]))[0]); w("exact",&c.exact()[0]); for (i,x) in c.inputs.iter().enumerate(){w(&format!("in{i}"),&x.to_real())} for (_,n) in c.graph.nodes(){println!("   {} {}",n.name,n.ty)} } };
 for w in ["c4","c8","c16","b16","b32","b128"]{ for a in [As::U16,As::U8]{ go(format!("linear {w} {a:?}"),&|n|{let x=n.input(&[1,8,512],1.,a); n.linear(x,128,fmt(w),a)}); }}
 for big in [1f32,10.,100.,1000.,10000.]{ go(format!("rms {big}"),&|n|{let mut v=n.noise(32*576,1.); for x in &mut v[..576]{*x*=big} let x=n.input_from(&[1,32,576],v,As::U16); let g=n.constant(&[576],1.,0.,As::U16); n.op(Op::RmsNorm{epsilon:1e-5},&[x,g],As::U16)}); }
 for s in [0.001f32,0.03,1000.]{ go(format!("rms scale {s}"),&|n|{ let x=n.input(&[1,32,576],s,As::U16); let g=n.constant(&[576],0.3,1.,As::U16); n.op(Op::RmsNorm{epsilon:1e-5},&[x,g],As::U16)}); }
 go(format!("rms heads"),&|n|{ let x=n.input(&[1,8,32,128],1.,As::U16); let g=n.constant(&[128],1.,1.,As::U16); n.op(Op::RmsNorm{epsilon:1e-6},&[x,g],As::U16)});
 for s in [1f32,4.,20.,100.]{ go(format!("sigmoid {s}"),&|n|{let x=n.input(&[1,32,512],s,As::U16); n.op(Op::Unary(UnaryOp::Sigmoid),&[x],PROBABILITY)}); 
   go(format!("softmax {s}"),&|n|{let x=n.input(&[1,4,32,256],s,As::U16); n.op(Op::Softmax,&[x],PROBABILITY)}); }
 for op in [BinaryOp::Add,BinaryOp::Sub,BinaryOp::Mul]{ for s in [1f32,30.,1000.,100000.]{ go(format!("{op:?} {s}"),&|n|{let a=n.input(&[1,32,512],s,As::U16); let b=n.input(&[1,32,512],1.,As::U16); n.binary(op,a,b,As::U16)}); }
  for z in [10f32,100.]{ go(format!("{op:?} narrow {z}"),&|n|{let [a,b]=[0,1].map(|_|{let v=n.noise(32*512,1.); let e=As::U16.fit(&[-3.*z,4.*z]); n.input_from(&[1,32,512],v,As::Exactly(e))}); n.binary(op,a,b,As::U16)}); } }
 for k in [As::SymmetricU8,As::U8,As::SymmetricU16,As::U16]{ go(format!("matmul {k:?}"),&|n|{let a=n.input(&[1,6,32,64],1.,As::U16); let b=n.input(&[1,2,64,256],1.,k); n.op(Op::MatMul,&[a,b],As::U16)});
  go(format!("convert {k:?}"),&|n|{let a=n.input(&[1,6,32,64],1.,As::U16); n.op(Op::Convert,&[a],k)}); }
}
